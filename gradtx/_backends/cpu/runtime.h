// Runs one generated kernel over several leaves, on XLA's threads.
//
// The including file defines the tables below before it, and `TILE_FUNCTION` after it. A call's
// arguments are a vector of scalars, a table of each leaf's places in it, and then `ARRAYS` arrays
// for each leaf. Its results are each leaf's outputs, or with `TOTAL` one number.

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "arithmetic.h"
#include "xla/ffi/api/c_api.h"

enum { BLOCK_SIZE = 32, TILE_SIZE = SPANS * SPAN_SIZE };
enum { PIECE_SIZE = 1 << 16 };  // The elements that a thread takes at a time.
enum { SUM_SIZE = 128 * SPAN_SIZE };  // The elements that are summed in float32, lane by lane.

enum extent { ELEMENT, PAIR, BLOCK, RUN, SUM };
static const enum extent extents[BUFFERS] = EXTENTS;
static const int item_sizes[BUFFERS] = ITEM_SIZES;

// A stretch of one leaf that starts on a block, and over which no `RUN` array changes.
struct tile {
  void *buffers[BUFFERS];
  uint32_t scalars[SCALARS + 1];
  int64_t start;            // Its place in the leaf,
  int64_t starts[BUFFERS];  // and in the current run of each `RUN` array.
};

// A tile is some spans of `n` elements each, from `from` on.
#define TILE_FUNCTION                                                           \
  INLINE void run_tile(const struct tile *tile, int64_t from, int spans, int n, \
                       float (*sums)[SPAN_SIZE])
TILE_FUNCTION;

#define FOR_EACH_SPAN \
  _Pragma("GCC unroll 1") for (int64_t span = 0, at = from; span < spans; span++, at += SPAN_SIZE)

// An output may be an input's buffer, but each element is read before it is written.
#ifdef __clang__
#define FOR_EACH_ELEMENT _Pragma("clang loop vectorize(assume_safety)") for (int i = 0; i < n; i++)
#else
#define FOR_EACH_ELEMENT _Pragma("GCC ivdep") for (int i = 0; i < n; i++)
#endif

// Between `n` four-bit codes, a byte each, and their packed bytes. An odd one out fills its byte.
INLINE void unpack(const uint8_t *restrict packed, uint8_t *restrict codes, int n) {
  for (int i = 0; i < (n + 1) / 2; i++) {
    codes[2 * i] = packed[i] & 15;
    codes[2 * i + 1] = packed[i] >> 4;
  }
}

INLINE void pack(uint8_t *restrict packed, const uint8_t *restrict codes, int n) {
  for (int i = 0; i < n / 2; i++) packed[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  if (n % 2) packed[n / 2] = codes[n - 1] | codes[n - 1] << 4;
}

struct leaf {
  char *buffers[BUFFERS];
  int64_t runs[BUFFERS];  // How many elements one number of each array stands for.
  const int32_t *places;
  int64_t size, row;
  int64_t stretch;     // The longest that a tile may be, which divides the size.
  int64_t piece_size;  // A multiple of the stretch, or else of the block.
  int64_t first_piece;
  int64_t first_part;  // A part is a stretch, or a piece of a long one. Each has its own sums.
};

// A helper may start after the call has returned, so the last user frees the job.
struct job {
  atomic_int users;
  atomic_llong next_piece, finished_pieces;
  int64_t pieces, parts, leaf_count;
  const uint32_t *scalars;
  double *sums;  // `SUMS` for each part.
  struct leaf leaves[];
};

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static void run_stretch(const struct job *job, const struct leaf *leaf, int64_t start, int n,
                        double *totals) {
  struct tile tile = {.start = start};
  for (int k = 0; k < SCALARS; k++) tile.scalars[k] = job->scalars[leaf->places[k]];
  for (int k = 0; k < BUFFERS; k++) {
    int64_t index = start;
    if (extents[k] == SUM) continue;
    if (extents[k] == PAIR || extents[k] == BLOCK) {
      int64_t width = extents[k] == PAIR ? 2 : BLOCK_SIZE;
      index = start / leaf->row * divide_up(leaf->row, width) + start % leaf->row / width;
    } else if (extents[k] == RUN) {
      index = start / leaf->runs[k];
      tile.starts[k] = start % leaf->runs[k];
    }
    tile.buffers[k] = leaf->buffers[k] + index * item_sizes[k];
  }
  float sums[SUMS ? SUMS : 1][SPAN_SIZE] = {0};
  int64_t at = 0;
  for (; at + TILE_SIZE <= n; at += TILE_SIZE) run_tile(&tile, at, SPANS, SPAN_SIZE, sums);
  for (; at < n; at += SPAN_SIZE) run_tile(&tile, at, 1, smaller(n - at, SPAN_SIZE), sums);
  for (int k = 0; k < SUMS; k++) {
    for (int lane = BLOCK_SIZE; lane < SPAN_SIZE; lane += BLOCK_SIZE)
      for (int i = 0; i < BLOCK_SIZE; i++) sums[k][i] += sums[k][lane + i];
    double total = 0;
    for (int i = 0; i < BLOCK_SIZE; i++) total += sums[k][i];
    totals[k] += total;
  }
}

static void run_piece(const struct job *job, int64_t piece) {
  const struct leaf *leaf = job->leaves + job->leaf_count - 1;
  while (leaf->first_piece > piece) leaf--;
  // Pieces are cut from groups: several short stretches, or one long one.
  int64_t group = leaf->stretch > leaf->piece_size ? leaf->stretch : leaf->piece_size;
  int64_t per_group = divide_up(group, leaf->piece_size), own = piece - leaf->first_piece;
  int64_t start = own / per_group * group + own % per_group * leaf->piece_size;
  int64_t end = smaller(smaller(start + leaf->piece_size, (own / per_group + 1) * group), leaf->size);
  int64_t most = SUMS ? smaller(SUM_SIZE, leaf->stretch) : leaf->stretch;
  while (start < end) {
    int64_t stretch = start / leaf->stretch;
    int64_t n = smaller(most, smaller(end, (stretch + 1) * leaf->stretch) - start);
    int64_t part = leaf->first_part + (per_group > 1 ? own : stretch);
    run_stretch(job, leaf, start, n, job->sums + part * SUMS);
    start += n;
  }
}

// XLA treats subnormal numbers as zero. Sets the processor's mode, and returns the old one.
#if defined(__x86_64__)
#define FLUSH_TO_ZERO 0x8040
static uint64_t get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
#define FLUSH_TO_ZERO (1 << 24)
static uint64_t get_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "The kernels are for x86-64 and 64-bit Arm."
#endif

static void take_pieces(struct job *job) {
  uint64_t mode = get_float_mode();
  set_float_mode(mode | FLUSH_TO_ZERO);
  for (int64_t piece; (piece = atomic_fetch_add(&job->next_piece, 1)) < job->pieces;) {
    run_piece(job, piece);
    atomic_fetch_add(&job->finished_pieces, 1);
  }
  set_float_mode(mode);
}

static void release(struct job *job) {
  if (atomic_fetch_sub(&job->users, 1) > 1) return;
  free(job->sums);
  free(job);
}

static void help(void *job) {
  take_pieces(job);
  release(job);
}

static int64_t size_of(const XLA_FFI_Buffer *buffer) {
  int64_t size = 1;
  for (int axis = 0; axis < buffer->rank; axis++) size *= buffer->dims[axis];
  return size;
}

static struct leaf read_leaf(const XLA_FFI_CallFrame *frame, int64_t n) {
  const XLA_FFI_Buffer *places = frame->args.args[1], *first = frame->args.args[2 + n * ARRAYS];
  struct leaf leaf = {.places = (int32_t *)places->data + n * (SCALARS + 1), .size = size_of(first)};
  leaf.row = first->rank ? first->dims[first->rank - 1] : 1;
  // Each row starts a new block, so rows of other lengths cannot be taken together.
  leaf.stretch = HAS_BLOCKS && leaf.row % BLOCK_SIZE ? leaf.row : leaf.size;
  for (int k = 0; k < BUFFERS; k++) {
    const XLA_FFI_Buffer *buffer = k < ARRAYS ? frame->args.args[2 + n * ARRAYS + k]
                                              : frame->rets.rets[n * (BUFFERS - ARRAYS) + k - ARRAYS];
    leaf.buffers[k] = buffer->data;
    leaf.runs[k] = leaf.size / size_of(buffer);
    if (extents[k] == RUN || extents[k] == SUM) leaf.stretch = smaller(leaf.stretch, leaf.runs[k]);
  }
  leaf.piece_size = leaf.stretch < PIECE_SIZE ? PIECE_SIZE / leaf.stretch * leaf.stretch : PIECE_SIZE;
  return leaf;
}

static int64_t pieces_of(const struct leaf *leaf) {
  if (leaf->stretch <= leaf->piece_size) return divide_up(leaf->size, leaf->piece_size);
  return leaf->size / leaf->stretch * divide_up(leaf->stretch, leaf->piece_size);
}

static int64_t parts_of(const struct leaf *leaf) {
  return leaf->size / leaf->stretch * divide_up(leaf->stretch, leaf->piece_size);
}

// In a fixed order, so that the number of threads makes no difference.
static float sum_of_parts(const struct job *job, int sum, int64_t first, int64_t count) {
  double total = 0;
  for (int64_t part = first; part < first + count; part++) total += job->sums[part * SUMS + sum];
  return total;
}

static void write_sums(const struct job *job, const struct leaf *leaf) {
  for (int k = ARRAYS, sum = 0; k < BUFFERS; k++) {
    if (extents[k] != SUM) continue;
    int64_t runs = leaf->size / leaf->runs[k], parts = parts_of(leaf) / runs;
    for (int64_t run = 0; run < runs; run++)
      ((float *)leaf->buffers[k])[run] = sum_of_parts(job, sum, leaf->first_part + run * parts, parts);
    sum++;
  }
}

// Whether a call of XLA's went well. If not, the calling thread does the work itself.
static int succeeded(const XLA_FFI_CallFrame *frame, XLA_FFI_Error *error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL, error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return !error;
}

static void start_helpers(const XLA_FFI_CallFrame *frame, struct job *job, int64_t most) {
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args count = {
      XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, NULL, frame->ctx, &threads};
  if (most < 1 || !succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&count))) return;
  for (int64_t n = 0; n < smaller(threads - 1, most); n++) {
    XLA_FFI_ThreadPool_Schedule_Args task = {
        XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL, frame->ctx, help, job};
    atomic_fetch_add(&job->users, 1);
    if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&task))) release(job);
  }
}

static XLA_FFI_Error *out_of_memory(const XLA_FFI_CallFrame *frame) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL,
                                    "gradtx: out of memory", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error *gradtx_handler(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){
        XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  int64_t leaf_count = (frame->args.size - 2) / ARRAYS, elements = 0;
  struct job *job = calloc(1, sizeof(struct job) + leaf_count * sizeof(struct leaf));
  if (!job) return out_of_memory(frame);
  job->users = 1;
  job->leaf_count = leaf_count;
  job->scalars = ((XLA_FFI_Buffer *)frame->args.args[0])->data;
  for (int64_t n = 0; n < leaf_count; n++) {
    job->leaves[n] = read_leaf(frame, n);
    job->leaves[n].first_piece = job->pieces;
    job->pieces += pieces_of(job->leaves + n);
    job->leaves[n].first_part = job->parts;
    job->parts += parts_of(job->leaves + n);
    elements += job->leaves[n].size;
  }
  job->sums = calloc(job->parts * SUMS + 1, sizeof(double));
  if (!job->sums) {
    release(job);
    return out_of_memory(frame);
  }
  start_helpers(frame, job, elements / PIECE_SIZE - 1);
  take_pieces(job);
  // Only pieces that a running helper has taken are left, so this wait is short.
  while (atomic_load(&job->finished_pieces) < job->pieces) sched_yield();
  if (TOTAL) *(float *)((XLA_FFI_Buffer *)frame->rets.rets[0])->data = sum_of_parts(job, 0, 0, job->parts);
  for (int64_t n = 0; n < leaf_count; n++) write_sums(job, job->leaves + n);
  release(job);
  return NULL;
}
