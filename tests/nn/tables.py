"""The conformance cases of every layer family."""

import importlib
from pathlib import Path

FAMILIES = sorted(path.stem for path in (Path(__file__).parent / "cases").glob("[!_]*.py"))
TABLES = [importlib.import_module(f"tests.nn.cases.{family}") for family in FAMILIES]
CASES = [case for table in TABLES for case in table.CASES]
ERRORS = [case for table in TABLES for case in table.ERRORS]
