from tests.support.libraries import warm_libraries  # noqa: F401
