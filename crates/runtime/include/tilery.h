/* Runs programs saved by `tilery compile`. Link with -ltilery_runtime, which `make c-library` builds. */

#ifndef TILERY_H
#define TILERY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum TileryDType {
    TILERY_BOOL,
    TILERY_INT8,
    TILERY_INT16,
    TILERY_INT32,
    TILERY_INT64,
    TILERY_UINT8,
    TILERY_UINT16,
    TILERY_UINT32,
    TILERY_UINT64,
    TILERY_FLOAT16,
    TILERY_BFLOAT16,
    TILERY_FLOAT32,
    TILERY_FLOAT64
};

/* A dense row-major array. It owns nothing. */
typedef struct {
    const char *name;
    uint32_t dtype; /* a TileryDType */
    size_t rank;
    const size_t *shape;
    const void *data; /* at any alignment */
} TileryTensor;

/* Any number of threads may run one model at once. */
typedef struct TileryModel TileryModel;

/* The outputs of one run. They stay valid until freed, even if the model is freed first. */
typedef struct TileryOutputs TileryOutputs;

/* Why the last call on this thread that returned NULL did so. Valid until the next one that does. */
const char *tilery_last_error(void);

/* A program holds native code: load only what you would run. With 0 threads, it uses those it was compiled for. */
TileryModel *tilery_model_load(const char *path, size_t threads);
/* The same, but it maps the file instead of copying it, so that processes share the weights. Nothing may write to the
 * file or truncate it until the model is freed; replacing it by renaming is safe. */
TileryModel *tilery_model_load_mapped(const char *path, size_t threads);
void tilery_model_free(TileryModel *model);

size_t tilery_input_count(const TileryModel *model);
/* Valid as long as the model. */
const char *tilery_input_name(const TileryModel *model, size_t index);

/* The inputs are matched by name, and read in place. Sequences and absent optionals are not supported. */
TileryOutputs *tilery_run(const TileryModel *model, const TileryTensor *inputs, size_t count);
void tilery_outputs_free(TileryOutputs *outputs);

size_t tilery_output_count(const TileryOutputs *outputs);
const TileryTensor *tilery_output(const TileryOutputs *outputs, size_t index);

#ifdef __cplusplus
}
#endif

#endif
