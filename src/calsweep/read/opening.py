"""Which files make up a source, and in which format each is."""

from calsweep import machine, storage
from calsweep.errors import InputError, counted, listing
from calsweep.read import paths
from calsweep.read.formats import FORMATS, ParsedFile, suffix_of, type_alike
from calsweep.read.parquet import ParquetShard
from calsweep.read.parsed import ParsedShard
from calsweep.read.shard import Shard
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Info, Location

PARQUET = ".parquet", ".parq", ".pq"

_NOTES = ".txt", ".json"  # in a folder, these are more often about the data than the data
_PICKLE = "a pickle, which could run code and is never read. Save its arrays with numpy.savez."
_REFUSED = {
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a workbook. Save the sheet as CSV."),
    ".npy": "a single array. Save it with its labels: numpy.savez(FILE, logits=..., label=...).",
    ".eval": "a log of Inspect. Convert it with `calsweep import inspect`.",
}

# Planning and each point of a multirun would parse a file again, so the last one stays for them.
_last: dict[str, ParsedShard] = {}
forget_parsed = _last.clear


def open_shards(root: Location, wanted: ColumnUses, warnings: list[str]) -> list[Shard]:
    if (info := root.info()) is None:
        raise InputError(f"{root}: no such file or folder. Check the path.")
    if info.is_folder:
        shards = _shards_under(root, wanted, warnings)
    elif (suffix := suffix_of(root.name)) not in FORMATS | _REFUSED or is_parquet(root):
        shards = [ParquetShard(root, "", info)]
    elif suffix in _REFUSED:
        raise InputError(f"{root}: this is {_REFUSED[suffix]}")
    else:
        shards = [_parsed(root, info, wanted)]
    warnings += [warning for shard in shards for warning in shard.warnings]
    return shards


def is_parquet(file: Location) -> bool:
    with file.open() as stream:
        return bool(stream.read(4) == b"PAR1")


def _parsed(file: Location, info: Info, wanted: ColumnUses) -> Shard:
    if (key := repr((file.typed, info, wanted))) not in _last:
        forget_parsed()
        kind = FORMATS[suffix_of(file.name)]
        _last[key] = ParsedShard(file, "", info, ParsedFile(file, kind, wanted, _room()))
    return _last[key]


def _shards_under(folder: Location, wanted: ColumnUses, warnings: list[str]) -> list[Shard]:
    """Its Parquet files, or failing those the files of its one other format."""
    files = dict(paths.files_under(folder))
    suffixes = {name: suffix_of(name) for name in files}
    chosen = [
        name
        for name, suffix in suffixes.items()
        if name.lower().endswith(PARQUET) or (not suffix and is_parquet(folder / name))
    ]
    found = {FORMATS[each] for each in suffixes.values() if each in FORMATS and each not in _NOTES}
    if not chosen and len(found) != 1:
        raise InputError(
            f"{folder}: this folder holds no Parquet file, and is not of one other format. Check "
            "the path, or name its files with a glob."
        )
    kind = None if chosen else found.pop()
    chosen = chosen or [
        n for n, s in suffixes.items() if FORMATS.get(s) is kind and s not in _NOTES
    ]
    if others := sorted(files.keys() - chosen):
        warnings.append(
            f"Left out {counted(len(others), 'file')} of {folder}, not named as "
            f"{kind.title if kind else 'Parquet'}: {listing(others, 5)}."
        )
    if kind is None:
        opened = storage.each_at_once(
            lambda name: ParquetShard(folder / name, name, files[name]), chosen, folder.is_remote
        )
        return [shard for shard in opened if not shard.is_result]  # they may be in the folder
    shards: list[ParsedShard] = []
    room = _room()
    for name in chosen:
        file = ParsedFile(folder / name, kind, wanted, room)
        shards.append(ParsedShard(folder / name, name, files[name], file))
        room -= file.held
    type_alike([shard.file for shard in shards])
    return list(shards)


def _room() -> int:
    """Bytes for parsed rows, beyond which a later pass parses them again."""
    return machine.available_memory() // 4
