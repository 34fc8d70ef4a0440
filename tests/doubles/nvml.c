/* A stand-in for libnvidia-ml.so.1, for tests only.
 *
 * It is compiled against NVIDIA's own nvml.h, so every signature, layout, constant and version word is NVIDIA's, and a
 * caller that disagrees with the header gets wrong values or an error. What it answers is read, at every call, from
 * the file that NVML_DOUBLE_STATE names: lines of "key value", where "3.key" is for GPU 3 alone. Two kinds of key are
 * faults: "fail" or "fail.FUNCTION" returns an error code, and "hang" or "hang.FUNCTION" blocks for as long as it is set.
 */
#include <nvml.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_GPUS = 16, NO_GPU = -1, TEXT = 256 };

static char state[16384];
static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;

static void load_state(void) {
    FILE *file = fopen(getenv("NVML_DOUBLE_STATE"), "r");
    state[0] = '\n';
    state[1 + (file ? fread(state + 1, 1, sizeof state - 2, file) : 0)] = 0;
    if (file) fclose(file);
}

static const char *text(int gpu, const char *key) {
    static char value[TEXT];
    char own[TEXT], shared[TEXT];
    snprintf(own, TEXT, "\n%d.%s ", gpu, key);
    snprintf(shared, TEXT, "\n%s ", key);
    const char *line = strstr(state, own) ? strstr(state, own) : strstr(state, shared);
    value[0] = 0;
    if (line) sscanf(strchr(line, ' ') + 1, "%255[^\n]", value);
    return value;
}

static double number(int gpu, const char *key) { return atof(text(gpu, key)); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int fault(int gpu, const char *kind, const char *function) {
    char key[TEXT];
    snprintf(key, TEXT, "%s.%s", kind, function);
    return *text(gpu, key) ? number(gpu, key) : number(gpu, kind);
}

static nvmlReturn_t enter(int gpu, const char *function) {
    pthread_mutex_lock(&driver_lock);
    for (load_state(); fault(gpu, "hang", function); load_state()) usleep(20000);
    pthread_mutex_unlock(&driver_lock);
    return fault(gpu, "fail", function);
}

/* A library's clean-up at exit can wait for a call that hangs, and then so does the process. */
__attribute__((destructor)) static void unload(void) {
    pthread_mutex_lock(&driver_lock);
    pthread_mutex_unlock(&driver_lock);
}

#define ENTER(gpu) \
    for (nvmlReturn_t status = enter(gpu, __func__); status != NVML_SUCCESS;) return status
#define GPU ((int)(intptr_t)device - 1)
#define ANSWER(target, value) \
    ENTER(GPU);               \
    target = value;           \
    return NVML_SUCCESS

/* Totals that grow with time at the rates in the state. */
enum { ENERGY, POWER_CAP, SW_THERMAL, HW_THERMAL, POWER_BRAKE, PCIE_TX, PCIE_RX, NVLINK_TX, NVLINK_RX, TENSOR, SM, DRAM, TOTALS };
typedef struct { double time, of[TOTALS]; } Totals;

static Totals totals(int gpu) {
    static Totals all[MAX_GPUS];
    unsigned reasons = number(gpu, "reasons");
    double rates[TOTALS] = {
        [ENERGY] = number(gpu, "power_mw"),
        [POWER_CAP] = !!(reasons & nvmlClocksEventReasonSwPowerCap),
        [SW_THERMAL] = !!(reasons & nvmlClocksEventReasonSwThermalSlowdown),
        [HW_THERMAL] = !!(reasons & nvmlClocksThrottleReasonHwThermalSlowdown),
        [POWER_BRAKE] = !!(reasons & nvmlClocksThrottleReasonHwPowerBrakeSlowdown),
        [PCIE_TX] = number(gpu, "pcie_tx"),
        [PCIE_RX] = number(gpu, "pcie_rx"),
        [NVLINK_TX] = number(gpu, "nvlink_tx"),
        [NVLINK_RX] = number(gpu, "nvlink_rx"),
        [TENSOR] = number(gpu, "tensor"),
        [SM] = number(gpu, "sm"),
        [DRAM] = number(gpu, "dram"),
    };
    double time = now(), elapsed = all[gpu].time ? time - all[gpu].time : 0;
    for (int i = 0; i < TOTALS; i++) all[gpu].of[i] += rates[i] * elapsed;
    all[gpu].time = time;
    return all[gpu];
}

/* The system */

nvmlReturn_t nvmlInit_v2(void) { return enter(NO_GPU, __func__); }

nvmlReturn_t nvmlShutdown(void) { return enter(NO_GPU, __func__); }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    ENTER(NO_GPU);
    snprintf(version, length, "%s", text(NO_GPU, "driver"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(NO_GPU);
    *count = number(NO_GPU, "gpus");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    ENTER(index);
    *device = (nvmlDevice_t)(intptr_t)(index + 1);
    return index < number(NO_GPU, "gpus") ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

/* One call for one figure */

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    ENTER(GPU);
    snprintf(name, length, "%s", text(GPU, "name"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    ENTER(GPU);
    snprintf(uuid, length, "GPU-abcdef00-0000-0000-0000-%012d", GPU + (int)number(GPU, "uuid_shift"));
    return NVML_SUCCESS;
}

/* With "utilization_swing" it is that much too high at one look, and too low at the next. */
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    static unsigned looks[MAX_GPUS];
    ENTER(GPU);
    double swing = number(GPU, "utilization_swing") * (looks[GPU]++ % 2 ? 1 : -1);
    *rates = (nvmlUtilization_t){.gpu = number(GPU, "utilization") + swing, .memory = 7};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {
    ENTER(GPU);
    unsigned room = *count;
    *count = number(GPU, "processes");
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) infos[i] = (nvmlProcessInfo_t){.pid = 1000 + i};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ENTER(GPU);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    memory->total = number(GPU, "memory_total");
    memory->reserved = number(GPU, "memory_reserved");
    memory->used = number(GPU, "memory_used");
    memory->free = memory->total - memory->reserved - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *power) { ANSWER(*power, number(GPU, "power_mw")); }

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *limit) {
    ANSWER(*limit, number(GPU, "power_limit_mw"));
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *energy) {
    ANSWER(*energy, number(GPU, "energy_start_mj") + totals(GPU).of[ENERGY]);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *celsius) {
    ANSWER(*celsius, sensor == NVML_TEMPERATURE_GPU ? number(GPU, "celsius") : 0);
}

/* With "clock_swing" the SM clock is that much too high at one look, and too low at the next. */
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz) {
    static unsigned looks[MAX_GPUS];
    ENTER(GPU);
    if (type == NVML_CLOCK_SM) *mhz = number(GPU, "clock") + number(GPU, "clock_swing") * (looks[GPU]++ % 2 ? 1 : -1);
    else *mhz = type == NVML_CLOCK_MEM ? number(GPU, "memory_clock") : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz) {
    ANSWER(*mhz, type == NVML_CLOCK_SM ? number(GPU, "max_clock") : 0);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *reasons) {
    ANSWER(*reasons, number(GPU, "reasons"));
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *count) {
    const char *key = type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "ecc_corrected" : "ecc_uncorrected";
    ANSWER(*count, number(GPU, key) + (counter == NVML_VOLATILE_ECC ? 0 : 1000));
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    ANSWER(*current = *pending, number(GPU, "mig") ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE);
}

/* Fields */

static nvmlReturn_t read_field(int gpu, nvmlFieldValue_t *field) {
    Totals total = totals(gpu);
    unsigned id = field->fieldId;
    /* Before driver 580.82 three counters had other numbers. Versions below 575 stand for drivers without them. */
    double driver = number(gpu, "driver");
    if (driver < 580 && id >= 251 && id <= 273) id = driver >= 575 && id <= 253 ? id + 18 : 0;
    double links = field->scopeId == UINT32_MAX ? 1 : 12;
    double value;
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    switch (id) {
    case NVML_FI_DEV_PERF_POLICY_POWER: value = total.of[POWER_CAP] * 1e9; break;
    case NVML_FI_DEV_PERF_POLICY_THERMAL:
    case NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN: value = total.of[SW_THERMAL] * 1e9; break;
    case NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN: value = total.of[HW_THERMAL] * 1e9; break;
    case NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN: value = total.of[POWER_BRAKE] * 1e9; break;
    case NVML_FI_DEV_REMAPPED_COR: value = number(gpu, "remapped_corrected"); break;
    case NVML_FI_DEV_REMAPPED_UNC: value = number(gpu, "remapped_uncorrected"); break;
    case NVML_FI_DEV_REMAPPED_PENDING: value = number(gpu, "remap_pending"); break;
    case NVML_FI_DEV_REMAPPED_FAILURE: value = number(gpu, "remap_failed"); break;
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX: value = total.of[NVLINK_TX] / 1024 / links; break;
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX: value = total.of[NVLINK_RX] / 1024 / links; break;
    default:
        /* These have 32 bits on a real H100, and the PCIe counters wrap. */
        if (id == NVML_FI_DEV_MEMORY_TEMP) value = number(gpu, "memory_celsius");
        else if (id == NVML_FI_DEV_PCIE_COUNT_TX_BYTES) value = total.of[PCIE_TX];
        else if (id == NVML_FI_DEV_PCIE_COUNT_RX_BYTES) value = total.of[PCIE_RX];
        else return NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = (unsigned long long)value;
        return NVML_SUCCESS;
    }
    field->value.ullVal = value;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    ENTER(GPU);
    for (int i = 0; i < count; i++) fields[i].nvmlReturn = read_field(GPU, &fields[i]);
    return NVML_SUCCESS;
}

/* GPM */

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    if (support->version != NVML_GPM_SUPPORT_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    ANSWER(support->isSupportedDevice, number(GPU, "gpm"));
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof(Totals));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) { ANSWER(*(Totals *)sample, totals(GPU)); }

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    ENTER(NO_GPU);
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    const Totals *first = (Totals *)request->sample1, *second = (Totals *)request->sample2;
    double seconds = second->time - first->time;
    if (seconds <= 0.1) return NVML_ERROR_INVALID_ARGUMENT;
    for (unsigned i = 0; i < request->numMetrics; i++) {
        nvmlGpmMetric_t *metric = &request->metrics[i];
        int which = -1;
        switch (metric->metricId) {
        case NVML_GPM_METRIC_ANY_TENSOR_UTIL: which = TENSOR; break;
        case NVML_GPM_METRIC_SM_UTIL: which = SM; break;
        case NVML_GPM_METRIC_DRAM_BW_UTIL: which = DRAM; break;
        case NVML_GPM_METRIC_PCIE_TX_PER_SEC: which = PCIE_TX; break;
        case NVML_GPM_METRIC_PCIE_RX_PER_SEC: which = PCIE_RX; break;
        case NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC: which = NVLINK_TX; break;
        case NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC: which = NVLINK_RX; break;
        }
        metric->nvmlReturn = which < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        if (which >= 0) metric->value = (second->of[which] - first->of[which]) / seconds / (which < TENSOR ? 1 << 20 : 1);
    }
    return NVML_SUCCESS;
}

/* Events. "xids" lists all that a GPU has ever had; a set gets those that are added after its registration. */

typedef struct { int registered[MAX_GPUS], seen[MAX_GPUS]; } EventSet;

static int nth_xid(int gpu, int n) {
    char *rest = (char *)text(gpu, "xids");
    while (n--) strtol(rest, &rest, 10);
    return strtol(rest, NULL, 10);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = calloc(1, sizeof(EventSet));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
    ANSWER(*types, nvmlEventTypeXidCriticalError | nvmlEventTypePState);
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t handle) {
    EventSet *set = (EventSet *)handle;
    ENTER(GPU);
    set->registered[GPU] = !!(types & nvmlEventTypeXidCriticalError);
    while (nth_xid(GPU, set->seen[GPU])) set->seen[GPU]++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t handle, nvmlEventData_t *event, unsigned timeout_ms) {
    EventSet *set = (EventSet *)handle;
    ENTER(NO_GPU);
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
        if (!set->registered[gpu] || !nth_xid(gpu, set->seen[gpu])) continue;
        event->device = (nvmlDevice_t)(intptr_t)(gpu + 1);
        event->eventType = nvmlEventTypeXidCriticalError;
        event->eventData = nth_xid(gpu, set->seen[gpu]++);
        return NVML_SUCCESS;
    }
    usleep(timeout_ms * 1000);
    return NVML_ERROR_TIMEOUT;
}
