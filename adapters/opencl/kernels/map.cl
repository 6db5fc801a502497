// `map`. Dimensions 0 and 1 are cut into tiles, which are then counted through the other dimensions.

typedef struct {
    // Of a tile, in elements.
    long width, height;
    // How many tiles: in dimension 0, in dimension 1, in all, and for each work group.
    long across, down, tiles, share;
    Nest nest;
} Parameters;

#define ALONG 0
#define OPDOCK_STORE(slot, TYPE, value) \
    STORE(TYPE, output##slot, at[INPUTS + slot], STEP(INPUTS + slot, ALONG), count, value)

#if LANES == 1

#define OPDOCK_LOAD(slot, TYPE) LOAD_INPUT(slot, TYPE)
// A tile has one element for each work item, and its width is a power of two.
#define RUN_TILE                                                      \
    const long x = left + (get_local_id(0) & (P.width - 1));          \
    const long y = top + (get_local_id(0) >> (63 - clz(P.width)));    \
    if (x < right && y < bottom) {                                    \
        COPY(at, origin);                                             \
        MOVE(at, 0, x);                                               \
        MOVE(at, 1, y);                                               \
        PROGRAM                                                       \
    }

#elif !defined(EACH_TRANSPOSED)

#define OPDOCK_LOAD(slot, TYPE) LOAD_INPUT(slot, TYPE)
#define RUN_TILE                                                  \
    NO_UNROLL for (long y = top; y < bottom; y++) {               \
        COPY(at, origin);                                         \
        MOVE(at, 0, left);                                        \
        MOVE(at, 1, y);                                           \
        NO_UNROLL for (long x = left; x < right; x += LANES) {    \
            const int count = AT_MOST(right - x, LANES);          \
            PROGRAM                                               \
            MOVE(at, 0, LANES);                                   \
        }                                                         \
    }

#else

// Some inputs are contiguous in dimension 1. Each is read in squares of 16 by 16, which are transposed in registers:
// four rounds of parting the even lanes from the odd ones do that.
#define READ_SQUARE(slot, TYPE)                                                                            \
    OPDOCK_STORED_##TYPE square##slot[16];                                                                 \
    NO_UNROLL for (int column = 0; column < 16; column++) {                                                \
        const long offset = at[slot] + AT_MOST(column, count - 1) * STEP(slot, 0);                         \
        square##slot[column] = LOAD_STORED(TYPE, input##slot, offset, 1, rows);                            \
    }                                                                                                      \
    UNROLL for (int turn = 0; turn < 4; turn++) {                                                          \
        OPDOCK_STORED_##TYPE parted[16];                                                                   \
        UNROLL for (int pair = 0; pair < 8; pair++) {                                                      \
            const OPDOCK_STORED_##TYPE first = square##slot[2 * pair], second = square##slot[2 * pair + 1]; \
            parted[pair] = (OPDOCK_STORED_##TYPE)(first.even, second.even);                                \
            parted[pair + 8] = (OPDOCK_STORED_##TYPE)(first.odd, second.odd);                              \
        }                                                                                                  \
        UNROLL for (int row = 0; row < 16; row++) square##slot[row] = parted[row];                         \
    }
#define LOAD_TRANSPOSED(slot, TYPE) OPDOCK_WIDEN_##TYPE(square##slot[row])
// LOAD_0 is either LOAD_INPUT or LOAD_TRANSPOSED.
#define OPDOCK_LOAD(slot, TYPE) LOAD_##slot(slot, TYPE)
#define RUN_TILE                                                  \
    NO_UNROLL for (long y = top; y < bottom; y += 16) {           \
        NO_UNROLL for (long x = left; x < right; x += 16) {       \
            const int count = AT_MOST(right - x, 16);             \
            const int rows = AT_MOST(bottom - y, 16);             \
            COPY(at, origin);                                     \
            MOVE(at, 0, x);                                       \
            MOVE(at, 1, y);                                       \
            EACH_TRANSPOSED(READ_SQUARE)                          \
            NO_UNROLL for (int row = 0; row < rows; row++) {      \
                PROGRAM                                           \
                MOVE(at, 1, 1);                                   \
            }                                                     \
        }                                                         \
    }

#endif

KERNEL(map) {
    const long first = get_group_id(0) * P.share, end = AT_MOST(first + P.share, P.tiles);
    NO_UNROLL for (long tile = first; tile < end; tile++) {
        long index = tile;
        const long left = take_digit(&index, P.across) * P.width, right = AT_MOST(left + P.width, SIZE(0));
        const long top = take_digit(&index, P.down) * P.height, bottom = AT_MOST(top + P.height, SIZE(1));
        START(origin);
        MOVE_OUTER(origin, index, 2, P.nest.rank);
        RUN_TILE
    }
}
