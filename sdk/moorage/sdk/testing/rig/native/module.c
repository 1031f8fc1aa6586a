/* A stand-in for ggml's CUDA and HIP modules, which the real engine loads.
 *
 * Each card has finite memory, taken from the host's, and computes on one CPU thread. All that is allocated
 * and computed goes in the ledger. Like the real modules, this one shows every card, and aborts at the first
 * kernel on a card that its build does not cover, and where it has no room for a context or for scratch.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "machine.h"

/* Compiled once, then overwritten in each copy with "FAMILY NAME ORDER ARCHITECTURE,ARCHITECTURE,...". */
__attribute__((visibility("default"))) char simulated_build[512] = "<the build goes here>";

static struct {
    char family[8]; /* "CUDA" or "ROCm" */
    char name[64];
    char order[16]; /* "forwards" or "backwards" */
    char architectures[400];
} build;

typedef struct {
    int index; /* into Machine.cards */
    Card card;
    char name[24];
    bool has_context, has_scratch, has_freed;
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type buffer_type;
} Gpu;

enum { ALIGNMENT = 128, SMALL_BUFFER = 1 << 20, LARGE_BUFFER = 256 << 20 };

static struct ggml_backend_reg registration;
static Gpu gpus[MAX_CARDS];
static int gpu_count;
static bool weightless;
static Use *ledger;

static Gpu *gpu_of(ggml_backend_dev_t device) { return device->context; }

static bool is_amd(void) { return strcmp(build.family, "ROCm") == 0; }

static _Noreturn void kernel_failed(const char *cause) {
    fprintf(stderr, "%s error: %s\n", build.family, cause);
    abort();
}

/* Memory that the engine does not count. It is taken once, and kept until the process ends. */
static void take_uncounted(const Gpu *gpu, bool *taken, int64_t size) {
    if (*taken) return;
    if (size > machine_free_bytes(gpu->index)) kernel_failed("out of memory");
    ledger[gpu->index].uncounted_bytes += size;
    *taken = true;
}

/* The real module does this in cudaSetDevice, which even a question about memory calls. */
static Gpu *with_context(ggml_backend_dev_t device) {
    Gpu *gpu = gpu_of(device);
    take_uncounted(gpu, &gpu->has_context, gpu->card.context_bytes);
    return gpu;
}

/* The kind of wrong answer that is hardest to notice: finite, and of the right size. */
static void spoil(struct ggml_tensor *result) {
    if (result->type != GGML_TYPE_F32) return;
    float *values = result->data;
    for (int64_t i = 0; i < ggml_nelements(result); i += 2) values[i] = -values[i];
}

/* Buffers */

static void buffer_free(ggml_backend_buffer_t buffer) {
    munmap(buffer->context, buffer->size);
    Gpu *gpu = gpu_of(buffer->buft->device);
    ledger[gpu->index].bytes -= buffer->size;
    gpu->has_freed |= buffer->size >= SMALL_BUFFER;
}

static void *buffer_base(ggml_backend_buffer_t buffer) { return buffer->context; }

static void buffer_fill(
    ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, uint8_t value, size_t offset, size_t size) {
    memset((char *)tensor->data + offset, value, size);
}

static void buffer_write(
    ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data, size_t offset, size_t size) {
    bool large_weights = buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && buffer->size >= LARGE_BUFFER;
    if (!(weightless && large_weights)) memcpy((char *)tensor->data + offset, data, size);
}

static void buffer_read(
    ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data, size_t offset, size_t size) {
    memcpy(data, (char *)tensor->data + offset, size);
}

static bool buffer_copy(ggml_backend_buffer_t buffer, const struct ggml_tensor *from, struct ggml_tensor *to) {
    if (from->buffer->iface.cpy_tensor != buffer_copy) return false;
    memcpy(to->data, from->data, ggml_nbytes(from));
    if (machine_fault("copy", gpu_of(buffer->buft->device)->index, build.name) == WRONG_ANSWER) spoil(to);
    return true;
}

static void buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    /* Dropped pages read as zeros, so a KV cache costs the host only what is written to it. */
    if (value != 0 || madvise(buffer->context, buffer->size, MADV_DONTNEED) != 0) {
        memset(buffer->context, value, buffer->size);
    }
}

static ggml_backend_buffer_t buffer_allocate(ggml_backend_buffer_type_t type, size_t size) {
    const Gpu *gpu = with_context(type->device);
    void *memory = MAP_FAILED;
    bool fails = machine_fault("alloc", gpu->index, build.name) ||
                 (gpu->has_freed && machine_fault("realloc", gpu->index, build.name));
    if (!fails && (int64_t)size <= machine_free_bytes(gpu->index)) {
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
    if (memory == MAP_FAILED) {
        fprintf(stderr, "allocating %zu MiB on %s: cudaMalloc failed: out of memory\n", size >> 20, gpu->name);
        return NULL;
    }
    Use *use = &ledger[gpu->index];
    use->bytes += size;
    if (use->bytes > use->peak_bytes) use->peak_bytes = use->bytes;
    struct ggml_backend_buffer_i functions = {
        .free_buffer = buffer_free,
        .get_base = buffer_base,
        .memset_tensor = buffer_fill,
        .set_tensor = buffer_write,
        .get_tensor = buffer_read,
        .cpy_tensor = buffer_copy,
        .clear = buffer_clear,
    };
    return ggml_backend_buffer_init(type, functions, memory, size);
}

static const char *buffer_type_name(ggml_backend_buffer_type_t type) { return gpu_of(type->device)->name; }

static size_t buffer_type_alignment(ggml_backend_buffer_type_t type) { return ALIGNMENT; }

/* Computing */

/* NVIDIA's machine code runs on later cards of the same major version. AMD's runs on one target, though the
 * runtime can be told to take a card for another. */
static bool code_runs_on(const char *code, const Card *card) {
    unsigned major, minor, step, card_major, card_minor;
    if (!is_amd()) {
        return sscanf(code, "%u.%u", &major, &minor) == 2 &&
               sscanf(card->architecture, "%u.%u", &card_major, &card_minor) == 2 && major == card_major &&
               minor <= card_minor;
    }
    char target[40];
    const char *override = getenv("HSA_OVERRIDE_GFX_VERSION");
    if (!override || sscanf(override, "%u.%u.%u", &major, &minor, &step) != 3) {
        return strcmp(code, card->architecture) == 0;
    }
    snprintf(target, sizeof target, "gfx%u%x%x", major, minor, step);
    return strcmp(code, target) == 0;
}

static bool build_covers(const Card *card) {
    char list[sizeof build.architectures];
    strcpy(list, build.architectures);
    for (char *rest = list; rest;) {
        if (code_runs_on(strsep(&rest, ","), card)) return true;
    }
    return false;
}

static bool attends(const struct ggml_tensor *node) {
    return node->op == GGML_OP_FLASH_ATTN_EXT || node->op == GGML_OP_SOFT_MAX;
}

static bool writes_quantised_cache(const struct ggml_tensor *node) {
    return node->op == GGML_OP_SET_ROWS && ggml_is_quantized(node->type);
}

static bool has_node(struct ggml_cgraph *graph, bool (*test)(const struct ggml_tensor *)) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        if (test(ggml_graph_node(graph, i))) return true;
    }
    return false;
}

static enum ggml_status stream_compute(ggml_backend_t stream, struct ggml_cgraph *graph) {
    Gpu *gpu = with_context(stream->device);
    if (!build_covers(&gpu->card)) kernel_failed("no kernel image is available for execution on the device");
    int fault = machine_fault("kernel", gpu->index, build.name);
    if (has_node(graph, attends)) {
        take_uncounted(gpu, &gpu->has_scratch, gpu->card.scratch_bytes);
        if (weightless) return GGML_STATUS_SUCCESS; /* it would take minutes, and mean nothing */
        fault = fault ?: machine_fault("attention", gpu->index, build.name);
    }
    if (has_node(graph, writes_quantised_cache)) fault = fault ?: machine_fault("cache", gpu->index, build.name);
    if (fault > 0) kernel_failed("unspecified launch failure");

    enum ggml_status status = ggml_backend_graph_compute(stream->context, graph);
    int nodes = ggml_graph_n_nodes(graph);
    if (fault == WRONG_ANSWER && nodes > 0) spoil(ggml_graph_node(graph, nodes - 1));
    ledger[gpu->index].nodes += nodes;
    return status;
}

static const char *stream_name(ggml_backend_t stream) { return gpu_of(stream->device)->name; }

static void stream_free(ggml_backend_t stream) {
    ggml_backend_free(stream->context);
    free(stream);
}

/* Devices */

static const char *device_name(ggml_backend_dev_t device) { return gpu_of(device)->name; }

static const char *device_description(ggml_backend_dev_t device) { return gpu_of(device)->card.name; }

static void device_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = machine_free_bytes(with_context(device)->index);
    *total_bytes = gpu_of(device)->card.total_bytes;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    return gpu_of(device)->card.integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    *properties = (struct ggml_backend_dev_props){
        .name = device_name(device),
        .description = device_description(device),
        .type = device_type(device),
        .device_id = gpu_of(device)->card.pci,
        .caps.mmap_support = true,
    };
    device_memory(device, &properties->memory_free, &properties->memory_total);
}

static ggml_backend_t device_open_stream(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = "simulated GPU";
    ggml_backend_t cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    ggml_backend_t stream = malloc(sizeof *stream);
    *stream = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = stream_name, .free = stream_free, .graph_compute = stream_compute},
        .device = device,
        .context = cpu,
    };
    return stream;
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t device) {
    return &gpu_of(device)->buffer_type;
}

static bool device_supports_operation(ggml_backend_dev_t device, const struct ggml_tensor *operation) {
    return true;
}

static bool device_supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == device_buffer_type(device);
}

static void add_gpu(int index, const Card *card) {
    Gpu *gpu = &gpus[gpu_count];
    gpu->index = index;
    gpu->card = *card;
    snprintf(gpu->name, sizeof gpu->name, "%s%d", build.family, gpu_count++);
    gpu->device = (struct ggml_backend_device){
        .iface.get_name = device_name,
        .iface.get_description = device_description,
        .iface.get_memory = device_memory,
        .iface.get_type = device_type,
        .iface.get_props = device_properties,
        .iface.init_backend = device_open_stream,
        .iface.get_buffer_type = device_buffer_type,
        .iface.supports_op = device_supports_operation,
        .iface.supports_buft = device_supports_buffer_type,
        .reg = &registration,
        .context = gpu,
    };
    gpu->buffer_type = (struct ggml_backend_buffer_type){
        .iface.get_name = buffer_type_name,
        .iface.alloc_buffer = buffer_allocate,
        .iface.get_alignment = buffer_type_alignment,
        .device = &gpu->device,
    };
}

/* Registration */

static const char *family_name(ggml_backend_reg_t reg) { return build.family; }

static size_t family_size(ggml_backend_reg_t reg) { return gpu_count; }

static ggml_backend_dev_t family_member(ggml_backend_reg_t reg, size_t i) { return &gpus[i].device; }

static void find_gpus(void) {
    /* A real module whose runtime cannot start loads all the same, with no devices. */
    if (!is_amd() && machine_fault("init", NO_CARD, build.name)) {
        fprintf(stderr, "ggml_cuda_init: failed to initialize CUDA\n");
        return;
    }
    Machine machine = machine_read();
    View view = machine_view(is_amd());
    bool backwards = strcmp(build.order, "backwards") == 0;
    weightless = machine.weightless;
    for (int i = 0; i < view.count; i++) {
        int index = view.cards[backwards ? view.count - 1 - i : i];
        add_gpu(index, &machine.cards[index]);
    }
}

static ggml_backend_reg_t start(void) {
    if (ledger) return &registration;
    sscanf(simulated_build, "%7s %63s %15s %399s", build.family, build.name, build.order, build.architectures);
    if (machine_fault("load", NO_CARD, build.name) || !(ledger = machine_open_ledger())) return NULL;
    registration = (struct ggml_backend_reg){
        .api_version = GGML_BACKEND_API_VERSION,
        .iface = {.get_name = family_name, .get_device_count = family_size, .get_device = family_member},
    };
    find_gpus();
    return &registration;
}

#pragma GCC visibility push(default)

/* The entry point of a module. */
ggml_backend_reg_t ggml_backend_init(void) { return start(); }

/* The entry point that an engine calls when the backend is linked into it. */
ggml_backend_reg_t ggml_backend_cuda_reg(void) { return start(); }
