#include <sidestep.h>
#include <stdio.h>

int main(void) { return puts(sidestep_version()) < 0; }
