"""Parquet's hybrid of repeated and bit-packed runs, which holds levels and dictionary indices.

A run starts with a varint. If that is even, half of it is how often the one value after it repeats.
If it is odd, half of it counts groups of eight packed values. The bytes cannot be trusted, and
numba checks no index, so every read is checked here.
"""

import numpy as np

from calsweep.kernels.cpu.lanes import load_word
from calsweep.kernels.cpu.launch import Array, inlined, kernel

DIFFERENT, DAMAGED = -1, -2  # in the place of the count of bytes that were used


@inlined
def byte_at(data: Array, at: int) -> int:
    return np.int64(data[np.uint64(at)])  # type: ignore[return-value]


@inlined
def _run(data: Array, at: int, width: int) -> tuple[int, bool, int, int]:
    """Decode a run's header: its count, whether it is packed, and its bytes' start and stop.

    The count is negative if the run is damaged. A last packed run may lack its padding.
    """
    number = 0
    for place in range(min(5, len(data) - at)):
        number |= (byte_at(data, at + place) & 127) << 7 * place
        if data[at + place] < 128:
            start, half = at + place + 1, number >> 1
            if number & 1:
                stop = min(start + half * width, len(data))
                return 8 * (stop - start) // width if width else 8 * half, True, start, stop
            stop = start + (width + 7) // 8
            return half if stop <= len(data) else -1, False, start, stop
    return -1, False, at, at


@kernel
def check_repetitions(data: Array, count: int, length: int, until_row: int) -> int:
    """Check that `count` levels are 0 at `until_row` and every `length` after, and else 1."""
    starts = 0  # of rows, as bits, in a byte that begins with one
    for bit in range(0, 8, length):
        starts |= 1 << bit
    at, shift = 0, 8 % length
    while count:
        run, is_packed, start, at = _run(data, at, 1)
        if run < 0:
            return DAMAGED
        run = min(run, count)
        count -= run
        if is_packed:
            wrong, whole, rest = 0, start + run // 8, run % 8
            for place in range(start, whole):
                wrong |= ~(byte_at(data, place) ^ starts << min(until_row, 8))
                until_row += (length if until_row < shift else 0) - shift
            if rest:
                wrong |= ~(byte_at(data, whole) ^ starts << min(until_row, 8)) & (1 << rest) - 1
            if wrong & 255:
                return DIFFERENT
        elif data[start] == 1 and run <= until_row:
            until_row -= run
        elif data[start] == 0 and run == 1 and not until_row:
            until_row = length - 1
        elif run:
            return DIFFERENT
    return at


@kernel
def check_nested_repetitions(data: Array, count: int, length: int, inner: int, done: int) -> int:
    """Check `count` levels of rows of `length` values in lists of `inner`, from the `done`-th of a
    row on. They must be 0 where a row starts, 1 where another list does, and else 2."""
    at, lists = 0, length // inner
    until, coming = -done % inner, -(-done // inner) % lists  # the next list, in its row
    while count:
        run, is_packed, start, at = _run(data, at, 2)
        if run < 0:
            return DAMAGED
        run, place = min(run, count), 0
        count -= run
        while place < run:
            byte = byte_at(data, start + (place >> 2) * is_packed)
            level, alike = (byte >> 2 * (place & 3) & 3, 1) if is_packed else (byte, run - place)
            if is_packed and byte == 0b10101010:
                alike = min(4 - (place & 3), run - place)
            if level == 2 and alike <= until:
                until, place = until - alike, place + alike
            elif level == min(coming, 1) and not until:
                until, coming, place = inner - 1, coming + 1 if coming + 1 < lists else 0, place + 1
            else:
                return DIFFERENT
    return at


@kernel
def check_definitions(data: Array, count: int, level: int) -> int:
    """Check that `count` levels all are `level`, the greatest, which is from 1 to 7."""
    at, width = 0, 1 + (level > 1) + (level > 3)
    packed = 255 // ((1 << width) - 1) * level
    while count:
        run, is_packed, start, at = _run(data, at, width)
        if run < 0:
            return DAMAGED
        run = min(run, count)
        count -= run
        if is_packed and width == 3:  # eight levels take three bytes
            for group in range(0, run, 8):
                levels = np.int64(_word(data, start + group * 3 // 8, start + group * 3 // 8 + 3))
                if (levels ^ 0o11111111 * level) & (1 << 3 * min(8, run - group)) - 1:
                    return DIFFERENT
        elif is_packed:
            wrong, whole, rest = 0, start + run * width // 8, run * width % 8
            for place in range(start, whole):
                wrong |= byte_at(data, place) ^ packed
            if rest:
                wrong |= (byte_at(data, whole) ^ packed) & (1 << rest) - 1
            if wrong:
                return DIFFERENT
        elif run and data[start] != level:
            return DIFFERENT
    return at


@kernel
def check_levels(
    repetitions: Array, definitions: Array, count: int, first: int, row: tuple[int, int, int]
) -> tuple[int, int]:
    """Check both levels of `count` values from a column's `first` on, and give both outcomes.

    `row` is the length of a row, that of the lists within it or 0, and the greatest definition.
    """
    length, inner, defined = row
    if inner:
        repeated = check_nested_repetitions(repetitions, count, length, inner, first % length)
    else:
        repeated = check_repetitions(repetitions, count, length, -first % length)
    return repeated, check_definitions(definitions, count, defined)


@inlined
def _word(data: Array, start: int, stop: int) -> np.uint64:
    """Read a little-endian integer of up to eight bytes."""
    word = np.uint64(0)
    for at in range(start, min(stop, len(data))):
        word |= np.uint64(data[at]) << np.uint64(8 * (at - start))
    return word


@kernel
def look_up(data: Array, skipped: int, dictionary: Array, values: Array) -> bool:
    """Fill `values` from the indices after the first `skipped`. False if they are damaged."""
    if not len(data) or not len(dictionary) or data[0] > 32:
        return False
    width, at, done = byte_at(data, 0), 1, -skipped
    mask, last = np.uint64((1 << width) - 1), np.uint64(len(dictionary) - 1)
    while done < len(values):
        run, is_packed, start, at = _run(data, at, width)
        if run < 0:
            return False
        target = values[max(done, 0) : max(done + run, 0)]
        bit, greatest = 8 * start + max(-done, 0) * width, np.uint64(0)
        if not is_packed:
            greatest = _word(data, start, at) if len(target) else greatest
            target[:] = dictionary[min(greatest, last)]
        elif at + 8 <= len(data):
            for place in range(len(target)):
                index = load_word(data, bit >> 3) >> np.uint64(bit & 7) & mask
                target[place], greatest = dictionary[min(index, last)], max(greatest, index)
                bit += width
        else:  # a load of eight bytes would run over the end
            for place in range(len(target)):
                index = _word(data, bit >> 3, (bit >> 3) + 8) >> np.uint64(bit & 7) & mask
                target[place], greatest = dictionary[min(index, last)], max(greatest, index)
                bit += width
        if greatest > last:
            return False
        done += run
    return True


@kernel
def join_streams(streams: Array, skipped: int, values: Array) -> None:
    """Fill `values` from split streams [bytes of a value, n]. The caller has checked n."""
    values[:] = 0
    for place in range(len(streams)):
        stream, shift = streams[place, skipped:], np.uint64(8 * place)
        for at in range(len(values)):
            values[at] |= np.uint64(stream[at]) << shift
