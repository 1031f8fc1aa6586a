#include "machine.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    char text[PATH_MAX];
} Path;

static Path path_of(const char *folder, const char *name) {
    const char *root = getenv("SIMULATED_MACHINE");
    Path path;
    snprintf(path.text, sizeof path.text, "%s/%s/%s", root ? root : "/nonexistent", folder, name);
    return path;
}

static bool parse_card(const char *line, Card *card) {
    return sscanf(line, "card %63s %15s %15s %" SCNd64 " %" SCNd64 " %" SCNd64 " %" SCNd64 " %" SCNd64 " %d %95[^\n]",
                  card->uuid, card->architecture, card->pci, &card->total_bytes, &card->free_bytes,
                  &card->bandwidth, &card->context_bytes, &card->scratch_bytes, &card->integrated,
                  card->name) == 10;
}

static bool parse_fault(const char *line, Fault *fault) {
    return sscanf(line, "fault %15s %15s %d %63s %47s", fault->stage, fault->effect, &fault->card,
                  fault->backend, fault->ticket) == 5;
}

Machine machine_read(void) {
    Machine machine = {0};
    FILE *file = fopen(path_of(".", "machine").text, "re");
    if (!file) return machine;
    char line[512];
    while (fgets(line, sizeof line, file)) {
        sscanf(line, "driver %d", &machine.driver_version);
        sscanf(line, "weightless %d", &machine.weightless);
        if (machine.card_count < MAX_CARDS && parse_card(line, &machine.cards[machine.card_count])) {
            machine.card_count++;
        }
        if (machine.fault_count < MAX_FAULTS && parse_fault(line, &machine.faults[machine.fault_count])) {
            machine.fault_count++;
        }
    }
    fclose(file);
    return machine;
}

/* An entry of a visibility list is a position in `view`, or the start of a UUID. */
static int find_card(const Machine *machine, const View *view, const char *entry) {
    char *end;
    long position = strtol(entry, &end, 10);
    if (end != entry) return position >= 0 && position < view->count ? view->cards[position] : NO_CARD;
    for (int i = 0; *entry && i < view->count; i++) {
        if (strncmp(machine->cards[view->cards[i]].uuid, entry, strlen(entry)) == 0) return view->cards[i];
    }
    return NO_CARD;
}

/* As in the real drivers, a list also sets the order, and ends at its first invalid entry. */
static View filter(const Machine *machine, View view, const char *list) {
    if (!list) return view;
    View kept = {0};
    char *copy = strdup(list), *rest = copy;
    while (rest && kept.count < MAX_CARDS) {
        int card = find_card(machine, &view, strsep(&rest, ","));
        if (card == NO_CARD) break;
        kept.cards[kept.count++] = card;
    }
    free(copy);
    return kept;
}

View machine_view(bool amd) {
    Machine machine = machine_read();
    View view = {0};
    for (int card = 0; card < machine.card_count; card++) {
        bool card_is_amd = strncmp(machine.cards[card].architecture, "gfx", 3) == 0;
        if (card_is_amd == amd) view.cards[view.count++] = card;
    }
    const char *cuda_list = getenv("CUDA_VISIBLE_DEVICES");
    if (!amd) return filter(&machine, view, cuda_list);

    view = filter(&machine, view, getenv("ROCR_VISIBLE_DEVICES"));
    const char *hip_list = getenv("HIP_VISIBLE_DEVICES");
    return filter(&machine, view, hip_list && *hip_list ? hip_list : cuda_list);
}

static bool strikes(const Fault *fault, const char *stage, int card, const char *backend) {
    if (strcmp(fault->stage, stage) != 0) return false;
    if (fault->card != NO_CARD && fault->card != card) return false;
    if (strcmp(fault->backend, "*") != 0 && strcmp(fault->backend, backend) != 0) return false;
    return strcmp(fault->ticket, "-") == 0 || unlink(path_of("tickets", fault->ticket).text) == 0;
}

int machine_fault(const char *stage, int card, const char *backend) {
    Machine machine = machine_read();
    for (int i = 0; i < machine.fault_count; i++) {
        const Fault *fault = &machine.faults[i];
        if (!strikes(fault, stage, card, backend)) continue;
        while (strcmp(fault->effect, "hang") == 0) pause();
        if (strcmp(fault->effect, "crash") == 0) raise(SIGSEGV);
        return strcmp(fault->effect, "wrong") == 0 ? WRONG_ANSWER : atoi(fault->effect);
    }
    return NO_FAULT;
}

/* A page counts while its owner holds the lock on it. The kernel drops the lock however the owner ends. */
static int64_t bytes_held(const char *page_name, int card) {
    int page = open(path_of("ledger", page_name).text, O_RDONLY | O_CLOEXEC);
    if (page < 0) return 0;
    Use use;
    bool alive = flock(page, LOCK_SH | LOCK_NB) != 0;
    bool whole = pread(page, &use, sizeof use, card * sizeof use) == sizeof use;
    close(page);
    bool counts = whole && (alive || machine_fault("release", card, ""));
    return counts ? use.bytes + use.uncounted_bytes : 0;
}

int64_t machine_free_bytes(int card) {
    int64_t left = machine_read().cards[card].free_bytes;
    DIR *ledger = opendir(path_of("ledger", "").text);
    if (!ledger) return left;
    for (struct dirent *entry; (entry = readdir(ledger));) left -= bytes_held(entry->d_name, card);
    closedir(ledger);
    return left > 0 ? left : 0;
}

Use *machine_open_ledger(void) {
    const size_t size = MAX_CARDS * sizeof(Use);
    char name[16];
    snprintf(name, sizeof name, "%d", getpid());
    /* Never closed: the lock must last as long as the process. */
    int page = open(path_of("ledger", name).text, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (page < 0 || flock(page, LOCK_EX) != 0 || ftruncate(page, size) != 0) return NULL;
    void *uses = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, page, 0);
    return uses == MAP_FAILED ? NULL : uses;
}
