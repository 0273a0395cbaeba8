/* A card's time. Whoever needs the card gets an equal share of it, as if their turns were
 * very short. The shares are computed, so the card's time does not depend on when a sleeper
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
} Job;

typedef struct { int64_t number, busy; } Tick;

typedef struct {
    int64_t time; /* accounted for up to here */
    Tick ticks[WINDOW_TICKS];
    Job jobs[MAX_JOBS];
} Account;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * SECOND + t.tv_nsec;
}

static void sleep_until(int64_t time) {
    struct timespec t = {time / SECOND, time % SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL) == EINTR) {}
}

void sim_sleep(double seconds) { sleep_until(now() + (int64_t)(seconds * SECOND)); }

/* How much of the card's time passes until one of the jobs that needs `amount` has had it. */
static int64_t time_for(const Account *a, int64_t amount) {
    int64_t total = 0;
    for (const Job *job = a->jobs; job < a->jobs + MAX_JOBS; job++) total += smaller(job->left, amount);
    return total;
}

static void advance(Account *a, int64_t until) {
    while (a->time < until) {
        int64_t waiting = 0, least = INT64_MAX;
        for (Job *job = a->jobs; job < a->jobs + MAX_JOBS; job++)
            if (job->left) waiting++, least = smaller(least, job->left);
        if (!waiting) break;
        int64_t number = a->time / TICK;
        int64_t step = smaller(smaller(until, (number + 1) * TICK) - a->time, least * waiting);
        int64_t share = (step + waiting - 1) / waiting;
        for (Job *job = a->jobs; job < a->jobs + MAX_JOBS; job++)
            if (job->left) job->left -= share;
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
        if (job->pid && sim_start_time(job->pid) != job->started) *job = (Job){0};
    advance(a, now());
    return fd;
}

static bool close_account(int fd, const Account *a) {
    bool written = pwrite(fd, a, sizeof *a, 0) == sizeof *a;
    sim_unlock(fd);
    return written;
}

bool card_work(const SimCard *card, double seconds) {
    Account a;
    int fd = open_account(card, &a);
    Job *mine = a.jobs;
    while (mine < a.jobs + MAX_JOBS && mine->pid) mine++;
    if (mine == a.jobs + MAX_JOBS) return close_account(fd, &a), false;
    *mine = (Job){getpid(), sim_start_time(getpid()), seconds * SECOND};
    while (mine->left) {
        if (!close_account(fd, &a)) return false;
        sleep_until(a.time + smaller(time_for(&a, mine->left), LONGEST_NAP));
        fd = open_account(card, &a);
    }
    *mine = (Job){0};
    return close_account(fd, &a);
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
