"""Writes the tests' Parquet files with pyarrow, and the rows that they hold as JSON."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"


def row(name: str, parameter: str, value: str | int) -> dict[str, Any]:
    """Rows differ in their tools' parameters, which Arrow then gives to all rows."""
    schema = {"type": "object", "properties": {parameter: {"type": type(value).__name__}}}
    call = {"type": "function", "function": {"name": name, "arguments": {parameter: value}}}
    return {
        "messages": [
            {"role": "user", "content": f"Please use {name}."},
            {"role": "assistant", "tool_calls": [call]},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def main() -> None:
    rows = [row("weather", "city", "Zürich"), row("timer", "minutes", 5), row("weather", "city", "Oslo")]
    (FIXTURES / "expected" / "parquet-rows.json").write_text(json.dumps(rows) + "\n")
    (FIXTURES / "parquet").mkdir(exist_ok=True)
    for compression in ["snappy", "zstd"]:
        path = FIXTURES / "parquet" / f"{compression}.parquet"
        pq.write_table(
            pa.Table.from_pylist(rows), path, compression=compression, row_group_size=2, store_schema=False
        )


if __name__ == "__main__":
    main()
