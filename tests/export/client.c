/*
 * A program that holds two exports of the tests' tagger. It knows `model` by the released header of version 1, and
 * `other` by today's. It exits with 0 if all that it asserts holds.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "c-interface-1.h"
#include "other.h"

enum { LENGTH = 100, CALLERS = 8 };
static int64_t tokens[LENGTH];
static float weights[LENGTH];
static tensorglass_tensor inputs[] = {
    {NULL, tokens, sizeof tokens, TENSORGLASS_INT64, 2, {1, LENGTH}},
    {NULL, weights, sizeof weights, TENSORGLASS_FLOAT32, 2, {1, LENGTH}},
};
static tensorglass_tensor expected[2];

static int count_threads(void) {
    DIR *folder = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

/* The system may list a thread for a moment after it has been joined. */
static void expect_threads(int count) {
    for (int tries = 0; tries < 5000 && count_threads() != count; tries++) usleep(1000);
    assert(count_threads() == count);
}

static int is_mapped(const char *path) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    int found = 0;
    while (fgets(line, sizeof line, maps)) found |= strstr(line, path) != NULL;
    fclose(maps);
    return found;
}

static void check_and_free(tensorglass_tensor *outputs) {
    for (int n = 0; n < 2; n++) {
        assert(outputs[n].bytes == expected[n].bytes && !memcmp(outputs[n].data, expected[n].data, outputs[n].bytes));
        model_free(&outputs[n]);
    }
}

static void *call(void *model) {
    tensorglass_tensor outputs[2] = {{0}};
    fesetround(FE_UPWARD);
    assert(model_run(model, inputs, 2, outputs, 2, NULL) == TENSORGLASS_OK);
    assert(fegetround() == FE_UPWARD);
    fesetround(FE_TONEAREST);
    check_and_free(outputs);
    return NULL;
}

static void run_in_own_memory(model_handle *model) {
    tensorglass_tensor outputs[2];
    tensorglass_run_options options = {0};
    assert(model_plan(model, inputs, 2, outputs, 2, &options.arena_bytes) == TENSORGLASS_OK);
    options.arena = malloc(options.arena_bytes);
    options.step_nanoseconds = malloc(model_step_count(model) * sizeof(int64_t));
    for (int n = 0; n < 2; n++) outputs[n].data = malloc(outputs[n].bytes);
    assert(model_run(model, inputs, 2, outputs, 2, &options) == TENSORGLASS_OK);
    assert(options.step_nanoseconds[0] > 0 && model_step(model, 0)->kernel[0]);
    check_and_free(outputs);
    free(options.arena);
    free(options.step_nanoseconds);
}

static void make_mistakes(model_handle *model) {
    tensorglass_tensor outputs[2] = {{0}};
    model_handle *none = model;
    assert(model_open("missing", NULL, &none) == TENSORGLASS_BAD_WEIGHTS && !none);
    assert(model_open("other.h", NULL, &none) == TENSORGLASS_BAD_WEIGHTS);
    assert(model_open(NULL, NULL, &none) == TENSORGLASS_BAD_CALL);
    assert(model_open("model.weights", NULL, NULL) == TENSORGLASS_BAD_CALL);
    assert(model_run(NULL, inputs, 2, outputs, 2, NULL) == TENSORGLASS_BAD_CALL);
    assert(model_run(model, NULL, 2, outputs, 2, NULL) == TENSORGLASS_BAD_CALL);
    assert(model_run(model, inputs, 2, NULL, 2, NULL) == TENSORGLASS_BAD_CALL);
    assert(model_plan(model, inputs, 2, NULL, 0, NULL) == TENSORGLASS_OK);
    assert(!model_input(NULL, 0) && !model_output_count(NULL) && !model_target(NULL)[0]);
    model_close(NULL);
    model_free(NULL);
    tokens[0] = -1;
    assert(model_run(model, inputs, 2, outputs, 2, NULL) == TENSORGLASS_INDEX_OUT_OF_RANGE && !outputs[0].data);
    assert(strstr(model_last_error(), "'tokens'"));
    tokens[0] = 0;
}

int main(void) {
    assert(model_version() == 1);
    for (int n = 0; n < LENGTH; n++) {
        tokens[n] = 7 * n;
        weights[n] = 0.01f * n;
    }
    for (int round = 0; round < 2; round++) {
        model_handle *alone, *model;
        other_handle *other;
        assert(model_open("model.weights", &(tensorglass_open_options){.threads = 1, .verify = 1}, &alone) == 0);
        assert(model_run(alone, inputs, 2, expected, 2, NULL) == TENSORGLASS_OK);
        expect_threads(1);
        assert(model_open("model.weights", &(tensorglass_open_options){.threads = 8}, &model) == 0);
        assert(other_open("other.weights", &(tensorglass_open_options){.threads = 3}, &other) == 0);
        expect_threads(8);

        pthread_t callers[CALLERS];
        for (int n = 0; n < CALLERS; n++) assert(pthread_create(&callers[n], NULL, call, model) == 0);
        for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
        run_in_own_memory(model);
        make_mistakes(model);

        pid_t child = fork();
        call(model);
        model_close(alone);
        model_close(model);
        expect_threads(8);
        tensorglass_tensor outputs[2] = {{0}};
        assert(other_run(other, inputs, 2, outputs, 2, NULL) == TENSORGLASS_OK);
        check_and_free(outputs);
        if (round == 1) usleep(100000); /* Now the workers are asleep when they are stopped. */
        other_close(other);
        expect_threads(1);
        assert(!is_mapped("model.weights"));
        for (int n = 0; n < 2; n++) model_free(&expected[n]);
        if (child == 0) return 0;
        int status;
        assert(waitpid(child, &status, 0) == child && status == 0);
    }
    return 0;
}
