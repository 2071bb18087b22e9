/* The floor: cuLaunchKernelEx in a loop, with everything prepared beforehand. */
typedef int (*Launch)(const void *config, void *function, void **params, void **extra);

int launch_many(Launch launch, const void *config, void *function, void ***params, int sets,
                int count) {
  for (int i = 0; i < count; i++) {
    int status = launch(config, function, params[i % sets], 0);
    if (status) return status;
  }
  return 0;
}
