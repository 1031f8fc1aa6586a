/* A stand-in for NVIDIA's management library, which reads free memory without taking any. */
#include <stdio.h>
#include <string.h>

#include "machine.h"

#pragma GCC visibility push(default)

typedef enum { SUCCESS = 0, UNINITIALIZED = 1, NO_PERMISSION = 4, NOT_FOUND = 6 } Result;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} Memory;

/* A device handle points into this. Unlike the driver, NVML ignores CUDA_VISIBLE_DEVICES. */
static Machine machine;
static bool initialized;

Result nvmlInit_v2(void) {
    int error = machine_fault("nvml", NO_CARD, "");
    machine = machine_read();
    initialized = error == NO_FAULT;
    return error;
}

Result nvmlShutdown(void) {
    initialized = false;
    return SUCCESS;
}

const char *nvmlErrorString(Result result) { return result == SUCCESS ? "no error" : "a simulated error"; }

Result nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "simulated-%d", machine.driver_version);
    return initialized ? SUCCESS : UNINITIALIZED;
}

Result nvmlDeviceGetHandleByUUID(const char *uuid, Card **handle) {
    if (!initialized) return UNINITIALIZED;
    for (int card = 0; card < machine.card_count; card++) {
        *handle = &machine.cards[card];
        if (strcmp((*handle)->uuid, uuid) == 0) return SUCCESS;
    }
    return NOT_FOUND;
}

Result nvmlDeviceGetMemoryInfo_v2(const Card *handle, Memory *memory) {
    if (!initialized) return UNINITIALIZED;
    int card = handle - machine.cards;
    memory->total = handle->total_bytes;
    memory->reserved = 0;
    memory->free = machine_free_bytes(card);
    memory->used = memory->total - memory->free;
    return machine_fault("memory", card, "") ? NO_PERMISSION : SUCCESS;
}
