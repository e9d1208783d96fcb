"""All that imports Ray, apart from the two actor classes in `actors`."""
