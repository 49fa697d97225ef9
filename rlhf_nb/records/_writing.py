"""Writers. Each finishes its output aside and then renames it, so a failure loses nothing."""

import base64
import json
import math
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError
from rlhf_nb.files import replacing
from rlhf_nb.records._splits import Row
from rlhf_nb.spreadsheet import write_table


def write_jsonl(path: str | Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write one JSON object per line, in UTF-8. NaN and infinity, which JSON lacks, become null."""
    with replacing(Path(path)) as draft, draft.open("wb") as file:
        for row in rows:
            # Some readers, str.splitlines among them, also break lines at these three.
            line = re.sub("[\x85\u2028\u2029]", lambda c: f"\\u{ord(c[0]):04x}", _json(row))
            file.write(f"{line}\n".encode(errors="replace"))


def write_csv(path: str | Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a UTF-8 table with a column for every name in any row.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, so use
    `write_jsonl` for data that must come back unchanged.
    """
    write_table(Path(path), [{name: _cell(value) for name, value in row.items()} for row in rows])


def save_dataset(
    folder: str | Path, splits: Mapping[str, Callable[[], Iterable[Row]]], description: str
) -> None:
    """Save a DatasetDict. Each split's function is called twice: for the types, then the rows.

    All splits get the same columns, with null where a row lacks one. A column whose values
    have no common type is stored as JSON text.
    """
    import pyarrow as pa

    folder = Path(folder).absolute()
    if folder.exists() and not (folder / "dataset_dict.json").is_file():
        if folder.is_file() or any(folder.iterdir()):
            raise InputError(f"{folder} exists and is not a saved dataset, so it was not replaced.")
    if not splits or not all(re.fullmatch(r"\w[\w.-]*", name) for name in splits):
        raise InputError(f"A dataset needs splits with plain names, not {list(splits)}.")
    types = _column_types(batch for rows in splits.values() for batch in _batches(rows()))
    schema = pa.schema([(name, pa.string() if t is None else t) for name, t in types.items()])
    with replacing(folder) as draft:
        # save_to_disk maps every row into memory, so it only lays out the folder.
        _save_empty(draft, splits, schema, description)
        for split, rows in splits.items():
            [shard] = (draft / split).glob("*.arrow")
            with shard.open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
                for batch in _batches(rows()):
                    values = {name: [row.get(name) for row in batch] for name in types}
                    for name in (name for name, kind in types.items() if kind is None):
                        values[name] = [None if v is None else _json(v) for v in values[name]]
                    writer.write_table(pa.Table.from_pydict(values, schema))


def _save_empty(folder: Path, splits: Iterable[str], schema: Any, description: str) -> None:
    import datasets

    info = datasets.DatasetInfo(description=description)
    # datasets keys its caches on the fingerprint, so no two saved splits may share one.
    data = datasets.DatasetDict(
        (split, datasets.Dataset(schema.empty_table(), info, fingerprint=uuid.uuid4().hex))
        for split in splits
    )
    quiet = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()  # they would report that no rows were saved
    try:
        data.save_to_disk(str(folder), num_shards=dict.fromkeys(data, 1))
    finally:
        if not quiet:
            datasets.enable_progress_bars()


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, 1000)), [])


def _column_types(batches: Iterable[list[Row]]) -> dict[str, Any]:
    """Each column's Arrow type, or None where no one type holds all its values."""
    import pyarrow as pa

    types: dict[str, Any] = {}
    not_floats = set()  # columns with a value that a float would change
    for batch in batches:
        for name in dict.fromkeys(name for row in batch for name in row):
            if types.setdefault(name, pa.null()) is None:
                continue
            values = [row.get(name) for row in batch]
            if any(type(v) is bool or (type(v) is int and abs(v) > 2**53) for v in values):
                not_floats.add(name)
            try:
                found = pa.array(values).type
                schemas = [pa.schema([(name, kind)]) for kind in (types[name], found)]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type
            except (pa.ArrowException, OverflowError):
                types[name] = None
    return types | {name: None for name in not_floats if types[name] == pa.float64()}


def _plain(value: Any) -> Any:
    """`value` in JSON's types. Parquet columns bring dates and bytes, and scores are arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode("ascii")
    return value if value is None or isinstance(value, str | int) else str(value)


def _json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False)


def _cell(value: Any) -> Any:
    value = _plain(value)
    return _json(value) if isinstance(value, dict | list) else value
