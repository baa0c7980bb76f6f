"""How many rows of a file may be left out because their golds can't be read."""

MIN_ROWS = 50
ONE_IN = 20
MAX_LEFT_OUT = 1_000
LIMIT = (
    f"at most one row in {ONE_IN} is left out of a file of {MIN_ROWS} or more, "
    f"up to {MAX_LEFT_OUT:,}"
)


def may_leave_out(rows: int) -> int:
    """More than this points to a wrong column or grader."""
    return min(rows // ONE_IN, MAX_LEFT_OUT) if rows >= MIN_ROWS else 0
