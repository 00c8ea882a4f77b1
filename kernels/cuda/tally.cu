// Bin search, and float64 sums of terms [rows, columns] by segment. See segments.cuh.
// A thread has a row in the search, and a team has one column of a tile or a segment in the sums.
// Neighbouring teams so read the same rows together.
#include "segments.cuh"

KERNEL find_cells(const double* positions, const double* cuts, Index rows, Index cut_count, int* cells) {
    const Index row = Index(blockIdx.x) * THREADS + threadIdx.x;
    if (row < rows) cells[row] = count_below(cuts, cut_count, positions[row]);
}

// One lane's part of a column's sum over a range. A null order takes the rows as they lie.
__device__ double lane_sum(
    const double* column, Index columns, const Index* order, Range range, int lane) {
    double sum = 0;
#pragma unroll 4
    for (Index place = range.start + lane; place < range.stop; place += TEAM_LANES) {
        sum += column[(order ? order[place] : place) * columns];
    }
    return sum;
}

KERNEL sum_tiles(
    const double* terms, const Index* order, const int* keys,
    Index rows, Index columns, Index tile_rows, double* tile_sums /* [tiles, columns] */) {
    const Team<TEAM_LANES> team;
    const Range tile = Segments{keys, rows, tile_rows}.whole_tile(team.number / columns);
    if (tile.start == tile.stop) return;
    const double sum = team.sum(lane_sum(terms + team.number % columns, columns, order, tile, team.lane));
    if (team.lane == 0) tile_sums[team.number] = sum;
}

KERNEL sum_segments(
    const double* terms, const Index* order, const int* keys,
    Index rows, Index columns, Index tile_rows, const double* tile_sums,
    Index segments, double* sums /* [segments, columns] */) {
    const Team<TEAM_LANES> team;
    const Index segment = team.number / columns, column = team.number % columns;
    if (segment >= segments) return;
    const auto [head, tiles, tail] = Segments{keys, rows, tile_rows}.parts(segment);
    const double sum = team.sum(
        lane_sum(terms + column, columns, order, head, team.lane) +
        lane_sum(tile_sums + column, columns, nullptr, tiles, team.lane) +
        lane_sum(terms + column, columns, order, tail, team.lane));
    if (team.lane == 0) sums[team.number] = sum;
}
