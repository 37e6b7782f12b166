/* All the loops, for the instruction set of the file that includes this. */
#include "vectors.h"

#include "copies.h"
#include "fft.h"
#include "pcm.h"

#include "log_features.h"

const Loops LOOPS = {features, pcm, pieces, interleaved, place};
