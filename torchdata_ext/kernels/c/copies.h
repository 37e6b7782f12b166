/* Moving bytes: scattered pieces into a batch, and a chunk into its rows. */

static void copy_streaming(uint8_t *target, const uint8_t *source, size_t size) {
    size_t done = MIN(-(uintptr_t)target % 64, size), part = (size - done) / (PARTS * 64) * 64;
    memcpy(target, source, done);
    for (size_t step = done; step < done + part; step += 64)
        for (size_t number = 0, first = step; number < PARTS; number++, first += part) {
            FETCH_AHEAD(source + first);
            if (number % 2 == 0) memcpy(target + first, source + first, 64);
            else for (size_t k = first; k < first + 64; k += sizeof(Floats)) STREAM(target + k, load(source + k));
        }
    done += PARTS * part;
    memcpy(target + done, source + done, size - done);
}

INLINE void fetch_piece(const uint8_t *piece, size_t size) {
    for (size_t line = 0; line < MIN(size, 512); line += 64) __builtin_prefetch(piece + line);
    __builtin_prefetch(piece + size - 1);
}

INLINE void small_pieces(const uint8_t *memory, const int64_t *places, size_t count, size_t size, uint8_t *out) {
    /* Each piece is a miss of the cache and of the TLB, so several are asked for at a time. */
    size_t ahead = size <= 64 ? 24 : 8;
    for (size_t k = 0; k < count; k++) {
        if (k + ahead < count) fetch_piece(memory + places[k + ahead], size);
        memcpy(out + k * size, memory + places[k], size);
    }
}

static void pieces(const uint8_t *memory, const int64_t *places, size_t count, size_t size, uint8_t *out, int stream) {
    if (stream) {
        for (size_t k = 0; k < count; k++) copy_streaming(out + k * size, memory + places[k], size);
        FENCE();
    } else if (size == 4) small_pieces(memory, places, count, 4, out);
    else if (size == 8) small_pieces(memory, places, count, 8, out);
    else small_pieces(memory, places, count, size, out);
}

INLINE void interleave(const uint8_t *restrict planes, ptrdiff_t plane, size_t count, size_t item,
                       uint8_t *restrict out) {
    for (size_t k = 0; k < count; k++)
        for (size_t byte = 0; byte < item; byte++) out[k * item + byte] = planes[(ptrdiff_t)byte * plane + k];
}

static void unshuffle(const Placement *job, size_t first, size_t count, uint8_t *out) {
    switch (job->item) {
    case 2: interleave(job->source + first, job->plane, count, 2, out); break;
    case 4: interleave(job->source + first, job->plane, count, 4, out); break;
    case 8: interleave(job->source + first, job->plane, count, 8, out); break;
    default: interleave(job->source + first, job->plane, count, job->item, out);
    }
}

/* Copy each run as its first and its last `piece` bytes, which may overlap. `size` is at most two pieces. */
INLINE void runs_of(uint8_t *target, ptrdiff_t apart, const uint8_t *source, ptrdiff_t step, size_t count,
                    size_t size, size_t piece) {
    size_t last = size - piece;
    for (size_t k = 0; k < count; k++, target += apart, source += step) {
        memcpy(target, source, piece);
        if (last) memcpy(target + last, source + last, piece);
    }
}

/* Runs are often a few values wide, and a call of memcpy would cost more than such a run. */
static void copy_runs(uint8_t *target, ptrdiff_t apart, const uint8_t *source, ptrdiff_t step, size_t count,
                      size_t size) {
    if (size > 128) runs_of(target, apart, source, step, count, size, size);
    else if (size >= 64) runs_of(target, apart, source, step, count, size, 64);
    else if (size >= 32) runs_of(target, apart, source, step, count, size, 32);
    else if (size >= 16) runs_of(target, apart, source, step, count, size, 16);
    else if (size >= 8) runs_of(target, apart, source, step, count, size, 8);
    else if (size >= 4) runs_of(target, apart, source, step, count, size, 4);
    else if (size >= 2) runs_of(target, apart, source, step, count, size, 2);
    else if (size) runs_of(target, apart, source, step, count, 1, 1);
}

/* Do what `pieces` does, for a column that has only its share of `out`. */
static void interleaved(const uint8_t *memory, const int64_t *places, size_t count, size_t size, uint8_t *out, int stream,
                        Interleave share) {
    enum { AHEAD = 8 };
    size_t turns = size / share.run;
    for (size_t k = 0; k < count; k++) {
        const uint8_t *piece = memory + places[k];
        uint8_t *target = out + k * turns * share.turn + share.start;
        if (k + AHEAD < count) fetch_piece(memory + places[k + AHEAD], size);
        if (!stream) copy_runs(target, share.turn, piece, share.run, turns, share.run);
        else
            for (size_t turn = 0; turn < turns; turn++)
                copy_streaming(target + turn * share.turn, piece + turn * share.run, share.run);
    }
    if (stream) FENCE();
}

/* Copy the runs along the last axis, which begin `from` the start of the source. */
static void place_line(const Placement *job, ptrdiff_t from, uint8_t *target) {
    enum { BLOCK = 256 };
    int last = job->axes - 1;
    size_t count = job->shape[last], size = job->run * job->item;
    ptrdiff_t step = job->source_steps[last], apart = job->target_steps[last];
    if (!job->plane) {
        copy_runs(target, apart, job->source + from, step, count, size);
    } else if ((size_t)step != job->run || 4 * job->run > BLOCK) {
        for (size_t k = 0; k < count; k++) unshuffle(job, from + k * step, job->run, target + (ptrdiff_t)k * apart);
    } else { /* One short run can't fill a vector, so many are unshuffled together and then dealt out. */
        uint8_t block[BLOCK * MAX_ITEM] __attribute__((aligned(64)));
        for (size_t k = 0, some; k < count; k += some) {
            some = MIN(BLOCK / job->run, count - k);
            unshuffle(job, from + k * step, some * job->run, block);
            copy_runs(target + (ptrdiff_t)k * apart, apart, block, size, some, size);
        }
    }
}

static void place_axis(const Placement *job, int axis, ptrdiff_t from, uint8_t *target) {
    if (axis == job->axes - 1) place_line(job, from, target);
    else
        for (ptrdiff_t k = 0; k < job->shape[axis]; k++)
            place_axis(job, axis + 1, from + k * job->source_steps[axis], target + k * job->target_steps[axis]);
}

static void place(const Placement *job) { place_axis(job, 0, 0, job->target); }
