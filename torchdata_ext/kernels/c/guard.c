/* Surviving a file that is truncated under its mapping, which raises SIGBUS.
 *
 * A signal's handler belongs to the whole process, so ours is installed only while some thread is in a loop. The count
 * of those threads and the displaced handler are the extension's only shared state, and change under the GIL.
 */
#include <Python.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include "guard.h"

static int guarded_threads;
static struct sigaction displaced;
static _Thread_local sigjmp_buf *volatile way_out;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    if (way_out && info->si_code > 0) siglongjmp(*way_out, 1); /* A signal that was sent has no positive code. */
    sigaction(SIGBUS, &displaced, NULL);
    raise(SIGBUS);
}

static void hand_back(void) {
    struct sigaction current;
    sigaction(SIGBUS, &displaced, &current);
    /* Another thread may have installed a handler of its own meanwhile, and that one stays. */
    if (current.sa_sigaction != on_bus_error) sigaction(SIGBUS, &current, NULL);
}

typedef struct {
    void (*work)(void *), *argument;
} Job;

/* Return the job if it was finished, and otherwise NULL. */
static void *attempt(void *argument) {
    Job *job = argument;
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) return way_out = NULL, NULL;
    way_out = &here;
    job->work(job->argument);
    return way_out = NULL, job;
}

static int attempt_together(Job *job, int threads) {
    enum { MOST_OTHERS = 15 };
    pthread_t others[MOST_OTHERS];
    int count = 0;
    while (count < threads - 1 && count < MOST_OTHERS && !pthread_create(others + count, NULL, attempt, job)) count++;
    int finished = attempt(job) != NULL;
    for (void *result; count--; finished &= result != NULL) pthread_join(others[count], &result);
    return finished;
}

int run_guarded(void (*work)(void *), void *argument, int threads) {
    /* With SA_NODEFER the signal isn't blocked in the handler, so jumping out needs no mask restored. */
    struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    if (!guarded_threads++) sigaction(SIGBUS, &ours, &displaced);
    PyThreadState *state = PyEval_SaveThread();
    int finished = attempt_together(&(Job){work, argument}, threads);
    PyEval_RestoreThread(state);
    if (!--guarded_threads) hand_back();
    return finished;
}

/* A forked child has none of the threads that were in a loop. */
static void after_fork(void) {
    if (guarded_threads) hand_back();
    guarded_threads = 0;
}

void prepare_guard(void) { pthread_atfork(NULL, NULL, after_fork); }
