/* What the Python module and the loops know of each other. The loops never touch a Python object. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAX_WINDOW 4096
#define MAX_RADIX 127
#define MAX_AXES 33 /* HDF5's 32, and the planes of a shuffled chunk. */
#define MAX_ITEM 32
#define MAX_LANES 16
#define MEAN (-1)

/* How one little-endian sample is stored. */
typedef enum { INT16, INT24, INT32, FLOAT32, FORMATS } Format;

static inline size_t width_of(Format format) { return format == INT16 ? 2 : format == INT24 ? 3 : 4; }

typedef struct {
    const uint8_t *bytes;
    size_t frames, channels;
    Format format;
} Audio;

typedef struct { float re, im; } Root;

/* The weights of one output bin, which are zero outside `count` powers from `first` on. */
typedef struct { int first, count; } Filter;

/* A plan holds what is the same for every utterance. It never changes once it is made. */
typedef struct {
    int taps, size; /* The samples in a frame, and their number once zeros are added for the FFT. */
    int hop, bins;
    float emphasis; /* If not 0, a frame loses its mean, and then each sample this much of the one before. */
    int points; /* Of the complex FFT. An even size packs two samples into each point. */
    int radices[16]; /* Ends with a 0. */
    float offset, floor; /* A bin is log(max(filtered power + offset, floor)). */
    float window[MAX_WINDOW];
    int place[MAX_WINDOW + 1]; /* Where the FFT leaves each frequency, since it doesn't reorder them. */
    Root roots[MAX_WINDOW], unpacking[MAX_WINDOW / 4 + 1];
    Filter *filters;
    float *weights; /* Those of each filter in turn. */
} Plan;

typedef struct {
    const Plan *plan;
    Audio audio;
    double level; /* The mean square to scale the audio to, or 0. */
    const float *mean, *scale; /* One for each bin, or NULL. */
    size_t mirrored; /* If not 0, frames are centred on their places, in audio of this length with mirrored ends. */
    float *out;
    size_t frames;
    void *scratch; /* scratch_bytes(plan), aligned to 64. */
} Features;

/* The spectrum, its powers and the bins as vectors, and then the samples of one vector of frames. */
static inline size_t scratch_bytes(const Plan *plan) {
    return sizeof(float) * MAX_LANES * (2 * plan->points + 2 * plan->size + plan->bins + 2 * MAX_LANES);
}

/* A copy between two strided arrays, whose last axis has become one run of bytes where it is dense in both. */
typedef struct {
    const uint8_t *source;
    uint8_t *target;
    int axes;
    ptrdiff_t shape[MAX_AXES], source_steps[MAX_AXES], target_steps[MAX_AXES];
    size_t item, run; /* The bytes in an item, and the items in a run. */
    ptrdiff_t plane; /* If not 0, byte k of an item lies k planes after its first, and source steps count items. */
} Placement;

/* Columns that share an output take turns in it. Of every `turn` bytes, one has `run` bytes from `start` on. */
typedef struct { ptrdiff_t start, run, turn; } Interleave;

typedef struct {
    void (*features)(const Features *);
    void (*pcm)(Audio, ptrdiff_t channel, float *out, int stream);
    void (*pieces)(const uint8_t *memory, const int64_t *places, size_t count, size_t size, uint8_t *out, int stream);
    void (*interleaved)(const uint8_t *memory, const int64_t *places, size_t count, size_t size, uint8_t *out, int stream,
                        Interleave);
    void (*place)(const Placement *);
} Loops;

extern const Loops baseline_loops, avx2_loops, avx512_loops;

/* Fill in the FFT's part of a plan, given its size. Returns 0 if that has too large a prime factor. */
int plan_transform(Plan *plan);

/* Fill in the filters from a matrix of `bins` rows and `size / 2 + 1` columns. Returns 0 without memory. */
int plan_filters(Plan *plan, const float *matrix);
