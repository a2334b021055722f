/* Built as libcuda.so.1 on top of the real driver, which then passes for one without green streams. */
int cuDriverGetVersion(int *version) {
    *version = 12040;
    return 0;
}
