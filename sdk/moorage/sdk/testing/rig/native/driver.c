/* A stand-in for NVIDIA's driver library: the calls that discover cards, answered from the machine.
 *
 * The real cuda-python bindings ask for every function by its unsuffixed name, through cuGetProcAddress_v2.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

typedef enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
} Result;

enum Attribute {
    INTEGRATED = 18,
    PCI_BUS = 33,
    PCI_SLOT = 34,
    MEMORY_CLOCK_KHZ = 36,
    MEMORY_BUS_BITS = 37,
    PCI_DOMAIN = 50,
    CAPABILITY_MAJOR = 75,
    CAPABILITY_MINOR = 76,
};

enum { BUS_BITS = 256, MAX_CONTEXT_DEPTH = 16 };

/* Fixed by cuInit, as a real process's cards are. A context is a pointer to an entry of view.cards. */
static Machine machine;
static View view;
static _Thread_local int *contexts[MAX_CONTEXT_DEPTH];
static _Thread_local int depth;

static Result check(int ordinal) {
    if (view.count == 0) return NOT_INITIALIZED;
    return ordinal >= 0 && ordinal < view.count ? SUCCESS : INVALID_DEVICE;
}

#define REQUIRE(ordinal) \
    if (check(ordinal) != SUCCESS) return check(ordinal)

static const Card *card_at(int ordinal) { return &machine.cards[view.cards[ordinal]]; }

static Result init(unsigned flags) {
    int error = machine_fault("init", NO_CARD, "");
    if (error) return error;
    machine = machine_read();
    view = machine_view(false);
    return view.count > 0 ? SUCCESS : NO_DEVICE;
}

static Result driver_version(int *version) {
    *version = machine_read().driver_version;
    return SUCCESS;
}

static Result device_count(int *count) {
    *count = view.count;
    return check(0);
}

static Result device_get(int *device, int ordinal) {
    *device = ordinal;
    return check(ordinal);
}

static Result device_name(char *text, int size, int ordinal) {
    REQUIRE(ordinal);
    snprintf(text, size, "%s", card_at(ordinal)->name);
    return SUCCESS;
}

static Result device_pci(char *text, int size, int ordinal) {
    REQUIRE(ordinal);
    snprintf(text, size, "%s", card_at(ordinal)->pci);
    for (char *c = text; *c; c++) { /* the real driver writes capitals, and ggml does not */
        if (*c >= 'a' && *c <= 'f') *c += 'A' - 'a';
    }
    return SUCCESS;
}

static Result device_uuid(unsigned char bytes[16], int ordinal) {
    REQUIRE(ordinal);
    const char *digits = card_at(ordinal)->uuid + strlen("GPU-");
    for (int i = 0; i < 16; i++, digits += 2) {
        if (*digits == '-') digits++;
        if (sscanf(digits, "%2hhx", &bytes[i]) != 1) return INVALID_VALUE;
    }
    return SUCCESS;
}

static Result device_total_memory(size_t *bytes, int ordinal) {
    REQUIRE(ordinal);
    *bytes = card_at(ordinal)->total_bytes;
    return SUCCESS;
}

static Result device_attribute(int *value, enum Attribute attribute, int ordinal) {
    REQUIRE(ordinal);
    const Card *card = card_at(ordinal);
    unsigned domain = 0, bus = 0, slot = 0, major = 0, minor = 0;
    sscanf(card->pci, "%x:%x:%x", &domain, &bus, &slot);
    sscanf(card->architecture, "%u.%u", &major, &minor);
    switch (attribute) {
        case INTEGRATED: *value = card->integrated; break;
        case PCI_DOMAIN: *value = domain; break;
        case PCI_BUS: *value = bus; break;
        case PCI_SLOT: *value = slot; break;
        case MEMORY_BUS_BITS: *value = BUS_BITS; break;
        /* Memory makes two transfers in each clock. */
        case MEMORY_CLOCK_KHZ: *value = card->bandwidth / (BUS_BITS / 8) / 2 / 1000; break;
        case CAPABILITY_MAJOR: *value = major; break;
        case CAPABILITY_MINOR: *value = minor; break;
        default: *value = 0;
    }
    return SUCCESS;
}

static Result context_retain(int **context, int ordinal) {
    REQUIRE(ordinal);
    *context = &view.cards[ordinal];
    if (machine_free_bytes(view.cards[ordinal]) < card_at(ordinal)->context_bytes) return OUT_OF_MEMORY;
    return machine_fault("context", view.cards[ordinal], "");
}

static Result context_push(int *context) {
    if (!context || depth == MAX_CONTEXT_DEPTH) return INVALID_CONTEXT;
    contexts[depth++] = context;
    return SUCCESS;
}

static Result context_pop(int **context) {
    if (depth == 0) return INVALID_CONTEXT;
    depth--;
    if (context) *context = contexts[depth];
    return SUCCESS;
}

static Result context_set(int *context) {
    context_pop(NULL);
    return context ? context_push(context) : SUCCESS;
}

static Result memory_info(size_t *free_bytes, size_t *total_bytes) {
    if (depth == 0) return INVALID_CONTEXT;
    int card = *contexts[depth - 1];
    *free_bytes = machine_free_bytes(card) - machine.cards[card].context_bytes;
    *total_bytes = machine.cards[card].total_bytes;
    return machine_fault("memory", card, "");
}

static Result error_text(int code, const char **text) {
    *text = code == SUCCESS ? "no error" : "a simulated error";
    return SUCCESS;
}

static const struct {
    const char *name;
    void *function;
} FUNCTIONS[] = {
    {"cuInit", init},
    {"cuDriverGetVersion", driver_version},
    {"cuDeviceGetCount", device_count},
    {"cuDeviceGet", device_get},
    {"cuDeviceGetName", device_name},
    {"cuDeviceGetPCIBusId", device_pci},
    {"cuDeviceGetUuid", device_uuid},
    {"cuDeviceTotalMem", device_total_memory},
    {"cuDeviceGetAttribute", device_attribute},
    {"cuDevicePrimaryCtxRetain", context_retain},
    {"cuDevicePrimaryCtxRelease", check},
    {"cuCtxPushCurrent", context_push},
    {"cuCtxPopCurrent", context_pop},
    {"cuCtxSetCurrent", context_set},
    {"cuMemGetInfo", memory_info},
    {"cuGetErrorName", error_text},
    {"cuGetErrorString", error_text},
};

__attribute__((visibility("default"))) Result cuGetProcAddress_v2(
    const char *name, void **function, int version, uint64_t flags, int *not_found) {
    *function = NULL;
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++) {
        if (strcmp(FUNCTIONS[i].name, name) == 0) *function = FUNCTIONS[i].function;
    }
    if (not_found) *not_found = *function == NULL;
    return SUCCESS;
}
