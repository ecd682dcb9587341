"""The source tree stays one that a newcomer can survey."""

import graphlib
from collections import Counter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[2]
PACKAGES = [path for top in ("schemas", "streams", "services") for path in ROOT.glob(f"{top}/runbreaker/*/__init__.py")]


def test_no_folder_has_over_20_source_files():
    files = [path for package in PACKAGES for path in package.parent.rglob("*") if path.suffix in (".py", ".html")]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in files)
    assert len(counts) > len(PACKAGES) > 0
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_no_modules_import_each_other_in_a_circle():
    """grimp counts imports under TYPE_CHECKING and inside functions too."""
    graph = grimp.build_graph(*(f"runbreaker.{path.parent.name}" for path in PACKAGES), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a CycleError names the circle
    assert order.index("runbreaker.schemas.events") < order.index("runbreaker.console.server")
