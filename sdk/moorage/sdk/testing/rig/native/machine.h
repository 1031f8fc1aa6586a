/* The simulated machine, as every stand-in library sees it.
 *
 * The variable SIMULATED_MACHINE names a folder. Its file `machine` has one fact on each line, and is read
 * afresh for every question, so that a test can change it under a running server. Its folder `ledger` has
 * one file for each process, in which that process records what it holds and has computed on each card.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_CARDS = 16, MAX_FAULTS = 32, NO_CARD = -1, NO_FAULT = 0, WRONG_ANSWER = -1 };

typedef struct {
    char uuid[64];
    char architecture[16]; /* "8.6" or "gfx1100" */
    char pci[16];
    char name[96];
    int64_t total_bytes;
    int64_t free_bytes; /* before anything in the ledger is taken off */
    int64_t bandwidth;  /* bytes a second */
    int64_t context_bytes;
    int64_t scratch_bytes;
    int integrated;
} Card;

typedef struct {
    char stage[16];
    char effect[16];  /* "hang", "crash", "wrong", or an error number */
    char backend[64]; /* "*" for any */
    char ticket[48];  /* "-", or a file that is deleted when the fault strikes, so that it strikes once */
    int card;         /* NO_CARD for any */
} Fault;

typedef struct {
    int driver_version; /* 12040 is 12.4 */
    int weightless;
    int card_count;
    int fault_count;
    Card cards[MAX_CARDS];
    Fault faults[MAX_FAULTS];
} Machine;

/* The cards that a process can see, as indices into Machine.cards, in the order of their ordinals. */
typedef struct {
    int count;
    int cards[MAX_CARDS];
} View;

/* A ledger file is an array of MAX_CARDS of these. */
typedef struct {
    int64_t bytes;
    int64_t peak_bytes;
    int64_t nodes;
    int64_t uncounted_bytes; /* the context and scratch memory */
} Use;

Machine machine_read(void);

/* The NVIDIA cards, or the AMD ones, that this process's visibility variables leave. */
View machine_view(bool amd);

/* Hangs or crashes if a fault says so. Otherwise returns NO_FAULT, WRONG_ANSWER or an error number. */
int machine_fault(const char *stage, int card, const char *backend);

/* What is left on a card after every living process has taken its share. */
int64_t machine_free_bytes(int card);

/* Opens this process's own page of the ledger. Returns NULL on failure. */
Use *machine_open_ledger(void);
