from kvplan.report.checks import render_checks
from kvplan.validate.checks import Check

PASSED = Check("peak bytes", "passed", "cpu", 2**30, 2**30, "bytes")
FAILED = Check("free pages", "failed", "NVIDIA H100", 200, 190, "pages", "first at step 17")
NOT_RUN = Check("hardware", "not-run", "", detail="There is no CUDA device.")


def test_a_failure_leads_and_shows_the_difference_and_the_device():
    lines = render_checks([PASSED, FAILED, NOT_RUN]).splitlines()
    assert lines[0] == "FAILED 1 of 2 checks; 1 not run"
    row = lines.index("On NVIDIA H100") + 2
    assert lines[row].split() == ["FAILED", "200", "190", "-5.0%", "free", "pages"]
    assert lines[row + 1].strip() == "first at step 17"
    assert lines[-1] == "- hardware: There is no CUDA device."


def test_nothing_run_is_not_a_pass():
    assert "passed" not in render_checks([NOT_RUN]).lower()


def test_a_difference_that_rounding_hides_is_shown_whole():
    assert "+512 B" in render_checks([Check("peak", "failed", "cpu", 2**30, 2**30 + 512, "bytes")])
