// Puts a call's description on the device, checks its offsets, and reports what was wrong with its data.
#include "embedding.cuh"

constexpr u32 UPLOAD_WORDS = 500;

struct UploadParams {
    u64 *to;
    u64 count;
    u64 words[UPLOAD_WORDS];
};

// Unlike a copy from the host, this never waits, and a graph that captures it keeps the words.
KERNEL(embedding_upload, UploadParams, THREADS, 1) {
    for (u32 index = threadIdx.x; index < params.count; index += THREADS) params.to[index] = params.words[index];
}

// A thread for each offset.
KERNEL(embedding_check_offsets, Lookups, THREADS, 4) {
    if (thread_index() > params.bags) return;
    const u32 position = u32(thread_index());
    const i64 value = params.offsets[position], end = params.count;
    const bool is_in_order = position == 0 ? value == 0 : params.offsets[position - 1] <= value && value <= end;
    if (!is_in_order || (position == params.bags && value != end)) atomicMin(&params.verdict->bad_offset, position);
}

struct ReportParams {
    Lookups lookups;
    i64 *skipped;
    FaultSink offset_sink;
    FaultSink index_sink;
};

// One thread, after the indices have been read and before any weight changes.
KERNEL(embedding_report, ReportParams, 32, 1) {
    const Lookups &lookups = params.lookups;
    const Verdict &verdict = *lookups.verdict;
    if (params.skipped) *params.skipped = i64(verdict.skipped);
    if (const u32 position = verdict.bad_offset; position != NOWHERE) {
        const i64 previous = position ? lookups.offsets[position - 1] : 0;
        report_fault(params.offset_sink, position, lookups.offsets[position], previous, lookups.count);
    } else if (verdict.bad_index != NOWHERE) {
        const Place place = lookups.locate(verdict.bad_index);
        const Span &span = lookups.spans[place.span];
        const u32 within = verdict.bad_index - (lookups.pieces ? span.first_bag : 0);
        report_fault(params.index_sink, span.number, within, place.index, span.table, lookups.tables[span.table].rows);
    }
}
