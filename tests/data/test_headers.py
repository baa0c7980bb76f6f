import pytest

from orchestrator.data.row_templates import row_template
from orchestrator.data.rows import Row
from orchestrator.validation.row_issues import (
    RowUsage,
    ScannedRows,
    absent_column_issues,
    template_issues,
)
from orchestrator.validation.row_scan import RowRequirements, scan_file


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("Priority (1-3)", "priority_1_3"),
        ("Price ($)", "price"),
        ("Paid?", "paid"),
        ("2nd try", "_2nd_try"),
        ("Größe / cm", "größe_cm"),
    ],
)
def test_a_template_reaches_a_header_with_signs(header, name):
    assert row_template(f"{{{{ {name} }}}}", "prompt").render(Row({header: "7"})) == "7"


def test_signs_are_passed_over_only_where_that_finds_one_column():
    assert Row({"Price ($)": 1, "Price": 2})["price"] == 2
    assert "c" not in Row({"C#": 1, "C++": 2})
    assert "id" not in Row({"_id": 1})
    assert "meta.gold" not in Row({"meta_gold": 1})


@pytest.mark.parametrize(
    ("prompt", "fix"),
    [
        ("{{ priority }}", "did you mean `Priority (1-3)`, written {{ priority_1_3 }}?"),
        ("{ticket_text}", "write {{ ticket_text }}"),
        ("{Ticket Text}", "write {{ ticket_text }}"),
    ],
)
def test_a_slip_in_a_prompt_is_answered_with_what_to_write(tmp_path, prompt, fix):
    (file := tmp_path / "rows.csv").write_text("Ticket Text,Priority (1-3)\na,1\nb,2\n")
    requirements = RowRequirements(templates=(prompt, None))
    usage = RowUsage(requirements, {"prompt": ("prompt",)})
    source = ScannedRows("train", str(file), usage, scan_file(str(file), requirements))
    issues = [*dict(absent_column_issues(source)).values(), *template_issues(source)]
    assert [issue.message.endswith(fix) for issue in issues] == [True]
