// `map`. Dimensions 0 and 1 are cut into tiles, which are then counted through the other dimensions.

typedef struct {
    // Of a tile, in elements.
    long width, height;
    // How many tiles: in dimension 0, in dimension 1, in all, and for each work group.
    long across, down, tiles, share;
    Nest nest;
} Parameters;

#define ALONG 0
#define STORE_OUTPUT(slot, TYPE, value) \
    STORE(TYPE, output##slot, at[INPUTS + slot], STEP(INPUTS + slot, ALONG), count, value)

#if LANES == 1

#define OPDOCK_LOAD(slot, TYPE) LOAD_INPUT(slot, TYPE)
#define OPDOCK_STORE(slot, TYPE, value) STORE_OUTPUT(slot, TYPE, value)
// A tile has one element for each work item, and its width is a power of two.
#define RUN_TILE                                                   \
    const long x = left + (get_local_id(0) & (P.width - 1));       \
    const long y = top + (get_local_id(0) >> (63 - clz(P.width))); \
    if (x < right && y < bottom) {                                 \
        COPY(at, origin);                                          \
        MOVE(at, 0, x);                                            \
        MOVE(at, 1, y);                                            \
        PROGRAM                                                    \
    }

#else

#ifdef EACH_TRANSPOSED
// Some inputs are contiguous in dimension 1. So that memory is both read and written in long runs, the tile of each is
// first transposed into a buffer, in squares of 16 by 16: four rounds of parting even lanes from odd ones do that.
// The buffer's spare row spreads a row of the tile over the sets of the cache.
#define TRANSPOSE(slot, TYPE)                                                                                   \
    OPDOCK_STORED_##TYPE tile##slot[MOST_WIDTH / 16][MOST_HEIGHT + 1];                                          \
    NO_UNROLL for (long x = left; x < right; x += 16) {                                                         \
        NO_UNROLL for (long y = top; y < bottom; y += 16) {                                                     \
            OPDOCK_STORED_##TYPE square[16], parted[16];                                                        \
            NO_UNROLL for (int column = 0; column < 16; column++) {                                             \
                const long offset = origin[slot] + AT_MOST(x + column, right - 1) * STEP(slot, 0) + y;          \
                PREFETCH((__global const ITEM_##TYPE *)input##slot + offset + 16 * STEP(slot, 0));              \
                square[column] = LOAD_STORED(TYPE, input##slot, offset, 1, AT_MOST(bottom - y, 16));            \
            }                                                                                                   \
            UNROLL for (int turn = 0; turn < 4; turn++) {                                                       \
                UNROLL for (int pair = 0; pair < 8; pair++) {                                                   \
                    const OPDOCK_STORED_##TYPE first = square[2 * pair], second = square[2 * pair + 1];         \
                    parted[pair] = (OPDOCK_STORED_##TYPE)(first.even, second.even);                             \
                    parted[pair + 8] = (OPDOCK_STORED_##TYPE)(first.odd, second.odd);                           \
                }                                                                                               \
                UNROLL for (int row = 0; row < 16; row++) square[row] = parted[row];                            \
            }                                                                                                   \
            UNROLL for (int row = 0; row < 16; row++) tile##slot[(x - left) >> 4][y - top + row] = square[row]; \
        }                                                                                                       \
    }
#define LOAD_TRANSPOSED(slot, TYPE) OPDOCK_WIDEN_##TYPE(tile##slot[(x - left) >> 4][y - top])
// The rows of such a tile are too short for the CPU to see what comes next.
#define LOOK_AHEAD(TYPE, buffer, operand) \
    PREFETCH((__global const ITEM_##TYPE *)buffer + at[operand] + STEP(operand, 1))
#define LOAD_DIRECTLY(slot, TYPE) (LOOK_AHEAD(TYPE, input##slot, slot), LOAD_INPUT(slot, TYPE))
// Each of LOAD_0, LOAD_1... is one of those two.
#define OPDOCK_LOAD(slot, TYPE) LOAD_##slot(slot, TYPE)
#define OPDOCK_STORE(slot, TYPE, value) \
    (LOOK_AHEAD(TYPE, output##slot, INPUTS + slot), STORE_OUTPUT(slot, TYPE, value))
#else
#define EACH_TRANSPOSED(X)
#define OPDOCK_LOAD(slot, TYPE) LOAD_INPUT(slot, TYPE)
#define OPDOCK_STORE(slot, TYPE, value) STORE_OUTPUT(slot, TYPE, value)
#endif

#define RUN_TILE                                               \
    EACH_TRANSPOSED(TRANSPOSE)                                 \
    NO_UNROLL for (long y = top; y < bottom; y++) {            \
        COPY(at, origin);                                      \
        MOVE(at, 0, left);                                     \
        MOVE(at, 1, y);                                        \
        NO_UNROLL for (long x = left; x < right; x += LANES) { \
            const int count = AT_MOST(right - x, LANES);       \
            PROGRAM                                            \
            MOVE(at, 0, LANES);                                \
        }                                                      \
    }

#endif

KERNEL(map) {
    const long first = GROUP_NUMBER * P.share, end = AT_MOST(first + P.share, P.tiles);
    NO_UNROLL for (long tile = first; tile < end; tile++) {
        long index = tile;
        const long left = take_digit(&index, P.across) * P.width, right = AT_MOST(left + P.width, SIZE(0));
        const long top = take_digit(&index, P.down) * P.height, bottom = AT_MOST(top + P.height, SIZE(1));
        START(origin);
        MOVE_OUTER(origin, index, 2, P.nest.rank);
        RUN_TILE
    }
}
