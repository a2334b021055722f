/* Cases that a program runs by name. The linker gathers them from all of its files. */
#pragma once

#include <stdbool.h>
#include <string.h>

struct test_case {
    const char *name;
    void (*run)(void);
};

/* Begins the definition of a case. */
#define CASE(name)                                                                                        \
    static void name(void);                                                                               \
    __attribute__((used, section("test_cases"))) static const struct test_case name##_case = {#name, name}; \
    static void name(void)

/* False if there is no such case. */
static inline bool run_case(const char *name) {
    extern const struct test_case __start_test_cases[], __stop_test_cases[];
    for (const struct test_case *entry = __start_test_cases; entry < __stop_test_cases; entry++)
        if (!strcmp(entry->name, name)) return entry->run(), true;
    return false;
}
