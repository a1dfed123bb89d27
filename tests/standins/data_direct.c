/* Stands in for libibverbs and libmlx5 on a node whose mlx5_1 has a Data Direct device, and whose mlx5_0 has none. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

static char *devices[] = {"mlx5_0", "mlx5_1", NULL};

char **ibv_get_device_list(int *count) {
    if (count) *count = 2;
    return devices;
}
void ibv_free_device_list(char **list) {}
char *ibv_get_device_name(char *device) { return device; }
char *ibv_open_device(char *device) { return device; }
int ibv_close_device(char *context) { return 0; }

int mlx5dv_get_data_direct_sysfs_path(char *context, char *path, size_t size) {
    if (strcmp(context, "mlx5_1")) return ENODEV;
    snprintf(path, size, "/devices/pci0009:00/0009:00:00.0/0009:03:00.0");
    return 0;
}
