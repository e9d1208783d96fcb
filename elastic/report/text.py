"""Numbers, fit for people to read."""


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2f} s" if 0 < seconds < 1 else f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min {rest:02d} s"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def count(things: int, noun: str) -> str:
    return f"{things:,} {noun}" + "s" * (things != 1)
