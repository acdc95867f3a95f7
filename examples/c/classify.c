/* Runs a saved model on one row of numbers, and prints its float32 outputs.
 *
 *     make c-library
 *     cc examples/c/classify.c -Icrates/runtime/include -Ltarget/release -ltilery_runtime -o classify
 *     tilery compile examples/service/model.onnx -o model.tilery
 *     LD_LIBRARY_PATH=target/release ./classify model.tilery 1 2 3 4
 */

#include <stdio.h>
#include <stdlib.h>

#include "tilery.h"

static int fail(void) {
    fprintf(stderr, "error: %s\n", tilery_last_error());
    return 1;
}

static void print(const TileryTensor *tensor) {
    size_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
    printf("%s:", tensor->name);
    for (size_t i = 0; i < count; i++) printf(" %g", ((const float *)tensor->data)[i]);
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL.tilery NUMBER...\n", argv[0]);
        return 2;
    }
    TileryModel *model = tilery_model_load(argv[1], 0);
    if (!model) return fail();

    size_t shape[] = {1, (size_t)argc - 2};
    float row[shape[1]];
    for (size_t i = 0; i < shape[1]; i++) row[i] = strtof(argv[i + 2], NULL);
    TileryTensor input = {tilery_input_name(model, 0), TILERY_FLOAT32, 2, shape, row};

    TileryOutputs *outputs = tilery_run(model, &input, 1);
    tilery_model_free(model);
    if (!outputs) return fail();
    for (size_t i = 0; i < tilery_output_count(outputs); i++) {
        const TileryTensor *output = tilery_output(outputs, i);
        if (output->dtype == TILERY_FLOAT32) print(output);
    }
    tilery_outputs_free(outputs);
    return 0;
}
