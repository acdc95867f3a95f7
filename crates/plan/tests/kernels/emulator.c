// Calls one kernel as tilery_base::abi describes. emulator.rs writes the standard input and reads the output.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 64, TASK_LENGTH = 3 };

typedef struct Context Context;
typedef void Task(const void *captures, int64_t begin, int64_t end, char *scratch);
typedef void Kernel(Context *context, char **buffers, const int64_t *sizes);

struct Context {
    void (*parallel_for)(const Context *context, Task *task, const void *captures, int64_t count);
    char *workspace;
    uint32_t status;
};

static char *scratch;

static void require(int holds, const char *action) {
    if (!holds) {
        perror(action);
        exit(1);
    }
}

// Short ranges, last first: a kernel may count on no particular division or order.
static void parallel_for(const Context *context, Task *task, const void *captures, int64_t count) {
    for (int64_t end = count; end > 0; end -= TASK_LENGTH) {
        task(captures, end > TASK_LENGTH ? end - TASK_LENGTH : 0, end, scratch);
    }
}

static size_t round_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

// Memory full of NaNs that ends where a forbidden page starts, so that any access past its end is fatal.
static char *allocate(size_t bytes, size_t alignment) {
    size_t page = getpagesize(), usable = round_up(bytes, page);
    char *start = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start != MAP_FAILED && mprotect(start + usable, page, PROT_NONE) == 0, "allocating");
    memset(start, 0xff, usable);
    return start + usable - round_up(bytes, alignment);
}

static char *read_bytes(size_t length, size_t alignment) {
    char *bytes = allocate(length, alignment);
    require(fread(bytes, 1, length, stdin) == length, "reading bytes");
    return bytes;
}

static size_t read_number(void) {
    uint64_t number;
    require(fread(&number, sizeof number, 1, stdin) == 1, "reading a number");
    return number;
}

int main(void) {
    size_t entry = read_number(), image_bytes = read_number();
    char *image = read_bytes(image_bytes, getpagesize());
    require(mprotect(image, image_bytes, PROT_READ | PROT_EXEC) == 0, "making the code executable");
    __builtin___clear_cache(image, image + image_bytes);

    Context context = {parallel_for, allocate(read_number(), ALIGNMENT), 0};
    scratch = allocate(read_number(), ALIGNMENT);
    const int64_t *sizes = (const int64_t *)read_bytes(read_number(), sizeof *sizes);
    size_t count = read_number(), lengths[count];
    char *buffers[count];
    for (size_t i = 0; i < count; i++) {
        lengths[i] = read_number();
        buffers[i] = read_bytes(lengths[i], 1);
    }

    ((Kernel *)(image + entry))(&context, buffers, sizes);

    fwrite(&context.status, sizeof context.status, 1, stdout);
    for (size_t i = 0; i < count; i++) {
        fwrite(buffers[i], 1, lengths[i], stdout);
    }
    return 0;
}
