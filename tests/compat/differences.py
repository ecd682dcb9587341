"""Every edit made to the released tests before they run against this code. Each must match, so none can go stale."""

from typing import NamedTuple


class Edit(NamedTuple):
    path: str  # under tests/, or a pattern
    released: str
    present: str
    why: str


# Results that were wrong in the release. Apart from these, its tests see no difference.
CORRECTED = [
    Edit(
        "e2e/test_faults.py",
        '(receipt["estimated"], receipt["cost_usd"]) == (True, stream.response.headers["x-runbreaker-call-hold"])',
        'receipt["estimated"] and '
        '0.0045 <= float(receipt["cost_usd"]) <= float(stream.response.headers["x-runbreaker-call-hold"])',
        "a dead edge's call is charged its last estimate, no less than its bill, and not its whole hold",
    ),
]

# The released API tests build a console in their own process, from names that are no part of the product's interface.
ADAPTED = [
    Edit("console/*.py", "console.founding import", "console.bootstrap import", "renamed"),
    Edit("console/*.py", "found_default_org", "create_default_org", "renamed"),
    Edit(
        "console/rig.py",
        "FILE.read_text()",
        'open("services/runbreaker/console/api/openapi.json").read()',
        "replies are held to the released description of the API",
    ),
    Edit(
        "support/processes.py",
        'str(Path(sys.executable).with_name("runbreaker"))',
        'os.environ["PRESENT_PROGRAM"]',
        "the servers are this code's, also when the tests import the release's",
    ),
    Edit(
        "support/cluster.py",
        'run("migrate", variables=',
        'run("migrate", executable=__import__("os").environ["RELEASED_PROGRAM"], variables=',
        "the cluster is one that has yet to adopt the newest level; `up` covers that level",
    ),
]

LEFT_OUT = {
    "tests/console/test_access.py::test_the_openapi_file_is_current_and_served": "compares two files of one commit",
}
