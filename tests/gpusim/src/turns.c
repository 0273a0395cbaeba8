/* A card's time. Whoever needs the card gets an equal share of it, as if their turns were
 * very short. Clients of MPS count as one, and overlap up to the whole card.
 * The shares are computed, so the card's time does not depend on when a sleeper
 * wakes: whoever looks at a card first brings its account up to the present. */
#include <errno.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "state.h"

#define SECOND 1000000000LL
#define TICK (SECOND / 100)
#define WINDOW_TICKS 50        /* utilization looks back this far */
#define LONGEST_NAP (5 * TICK) /* so that a neighbour's death is noticed */
#define MAX_JOBS 128

typedef struct {
    int pid; /* 0 for a free place */
    uint64_t started;
    int64_t left;
    double share; /* of the card; 0 unless it is a client of MPS */
} Job;

typedef struct { int64_t number, busy; } Tick;

typedef struct {
    int64_t time; /* accounted for up to here */
    int64_t faulted; /* clients whose contexts are older than this have failed */
    Tick ticks[WINDOW_TICKS];
    Job jobs[MAX_JOBS];
} Account;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

int64_t sim_now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * SECOND + t.tv_nsec;
}

static void sleep_until(int64_t time) {
    struct timespec t = {time / SECOND, time % SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL) == EINTR) {}
}

void sim_sleep(double seconds) { sleep_until(sim_now() + (int64_t)(seconds * SECOND)); }

/* Accounts for the time up to `until`, or up to the end of job `last` if there is one. */
static void advance(Account *a, int64_t until, const Job *last) {
    while (a->time < until) {
        if (last && !last->left) return;
        double turns = 0, shares = 0;
        for (Job *job = a->jobs; job < a->jobs + MAX_JOBS; job++)
            if (job->left) turns += !job->share, shares += job->share;
        turns += shares > 0;
        if (!turns) break;
        double slowdown[] = {turns, turns * (shares > 1 ? shares : 1)}; /* of others, and of clients */
        int64_t number = a->time / TICK, step = smaller(until, (number + 1) * TICK) - a->time;
        for (Job *job = a->jobs; job < a->jobs + MAX_JOBS; job++)
            if (job->left) step = smaller(step, job->left * slowdown[job->share > 0]);
        for (Job *job = a->jobs; job < a->jobs + MAX_JOBS; job++)
            job->left -= smaller(job->left, step / slowdown[job->share > 0] + 1);
        Tick *tick = &a->ticks[number % WINDOW_TICKS];
        *tick = (Tick){number, step + (tick->number == number ? tick->busy : 0)};
        a->time += step;
    }
    a->time = until;
}

static int open_account(const SimCard *card, Account *a) {
    char name[32];
    snprintf(name, sizeof name, "time-%d", card->index);
    int fd = sim_lock(name);
    if (pread(fd, a, sizeof *a, 0) != sizeof *a) *a = (Account){0};
    for (Job *job = a->jobs; job < a->jobs + MAX_JOBS; job++)
        if (job->pid && sim_start_time(job->pid) != job->started) {
            if (job->share && job->left && !mps_is_terminated(job->pid)) {
                a->faulted = a->time;
                sim_event("fault %d died with work in flight", job->pid);
            }
            *job = (Job){0};
        }
    advance(a, sim_now(), NULL);
    return fd;
}

static bool close_account(int fd, const Account *a) {
    bool written = pwrite(fd, a, sizeof *a, 0) == sizeof *a;
    sim_unlock(fd);
    return written;
}

SimResult card_work(const SimCard *card, double seconds, double share, int64_t since) {
    Account a;
    int fd = open_account(card, &a);
    Job *mine = a.jobs;
    while (mine < a.jobs + MAX_JOBS && mine->pid) mine++;
    if (mine == a.jobs + MAX_JOBS) return close_account(fd, &a), SIM_BUSY;
    *mine = (Job){getpid(), sim_start_time(getpid()), seconds * SECOND, mps_is_client(card) ? share : 0};
    SimResult result = SIM_OK;
    while (true) {
        if (mine->share && a.faulted > since) result = SIM_FAULT;
        if (mine->share && mps_is_terminated(getpid())) result = SIM_TERMINATED;
        if (result != SIM_OK || !mine->left) break;
        if (!close_account(fd, &a)) return SIM_BUSY;
        advance(&a, a.time + LONGEST_NAP, mine); /* only a forecast: it is read anew */
        sleep_until(a.time);
        fd = open_account(card, &a);
    }
    *mine = (Job){0};
    return close_account(fd, &a) ? result : SIM_BUSY;
}

void card_fault(const SimCard *card) {
    Account a;
    int fd = open_account(card, &a);
    if (mps_is_client(card)) a.faulted = a.time;
    close_account(fd, &a);
}

int card_busy_percent(const SimCard *card) {
    Account a;
    int fd = open_account(card, &a);
    close_account(fd, &a);
    int64_t first = a.time / TICK - WINDOW_TICKS + 1, span = a.time - first * TICK, busy = 0;
    for (const Tick *tick = a.ticks; tick < a.ticks + WINDOW_TICKS; tick++)
        if (tick->number >= first) busy += tick->busy;
    return (100 * busy + span / 2) / span;
}
