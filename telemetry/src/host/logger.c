/* The logger that a hosted plugin is given. It only formats: Rust decides what is printed. */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

static void (*print)(int level, const char *text);

void sidestep_set_plugin_printer(void (*printer)(int level, const char *text)) { print = printer; }

void sidestep_plugin_logger(int level, uint64_t subsystems, const char *file, int line, const char *format, ...) {
    (void)subsystems, (void)file, (void)line;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    int length = format ? vsnprintf(text, sizeof text, format, arguments) : -1;
    va_end(arguments);
    if (length >= 0) print(level, text);
}
