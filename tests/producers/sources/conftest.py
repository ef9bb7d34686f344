import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollstream as rs


@pytest.fixture
def read(tmp_path):
    """Write text, bytes or a list of rows to a file, and return its tasks."""

    def read_(content, name="tasks.jsonl", **options):
        if isinstance(content, list) and name.endswith(".parquet"):
            pq.write_table(pa.Table.from_struct_array(pa.array(content)), tmp_path / name)
        else:
            if isinstance(content, list):
                content = "".join(json.dumps(row) + "\n" for row in content)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(rs.read_tasks(tmp_path / name, **options))

    return read_
