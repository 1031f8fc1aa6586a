/* Runs a kernel on one node. The node and all its data are in a file, which is mapped where its pointers expect.
   Arguments: the file, its address, its size, the node's address, and the number of threads. */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

struct params { int ith, nth; size_t wsize; void *wdata; void *threadpool; };
void *get_tensor_traits(void *self, void *node);
int64_t work_size(void *self, int64_t threads, void *node, size_t *size);
int64_t compute_forward(void *self, struct params *params, void *node);

static void *node;

void ggml_barrier(void *barrier) { pthread_barrier_wait(barrier); }

static void *work(void *params) { return (void *)compute_forward(NULL, params, node); }

int main(int count, char **arguments) {
    void *address = (void *)atoll(arguments[2]);
    int threads = atoi(arguments[5]), file = open(arguments[1], O_RDWR);
    node = (void *)atoll(arguments[4]);
    if (mmap(address, atoll(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != address) return 2;
    if (!get_tensor_traits(&node, node)) return 3;
    size_t size;
    work_size(NULL, threads, node, &size);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, threads);
    void *scratch = malloc(size);
    pthread_t ids[threads];
    struct params params[threads];
    for (int index = 0; index < threads; index++) {
        params[index] = (struct params){index, threads, size, scratch, &barrier};
        pthread_create(&ids[index], NULL, work, &params[index]);
    }
    for (int index = 0; index < threads; index++) pthread_join(ids[index], NULL);
    return 0;
}
