#pragma once

/* Run `work(argument)` without the GIL, on this thread and on up to `threads - 1` others, which end with the call.
 * Returns 0 if one of them touched a mapped page that its file no longer has. */
int run_guarded(void (*work)(void *), void *argument, int threads);

/* Call once, when the module is imported. */
void prepare_guard(void);
