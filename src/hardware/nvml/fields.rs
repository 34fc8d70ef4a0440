//! The figures that NVML gives as numbered fields.

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::struct_wrappers::device::FieldValueSample;
use nvml_wrapper::structs::device::FieldId;
// Driver 580.82 renumbered some fields. The wrapper translates from these constants, not from the current header's.
use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

use crate::hardware::Reading;
use crate::hardware::reading::ByLabel;

pub fn read(device: &Device, reading: &mut Reading) {
    let [power_cap, sw_thermal, hw_thermal, power_brake, thermal] = values(
        device,
        [
            NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP,
            NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN,
            NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN,
            NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
            NVML_FI_DEV_PERF_POLICY_THERMAL,
        ],
    )
    .map(|nanoseconds| Some(nanoseconds? / 1e9));
    reading.throttled_seconds = known([
        ("power_cap", power_cap),
        ("sw_thermal", sw_thermal),
        ("hw_thermal", hw_thermal),
        ("power_brake", power_brake),
        // All that an older driver says about heat.
        ("thermal", if sw_thermal.is_none() { thermal } else { None }),
    ]);

    let [memory_temperature, corrected, uncorrected, pending, failed] = values(
        device,
        [
            NVML_FI_DEV_MEMORY_TEMP,
            NVML_FI_DEV_REMAPPED_COR,
            NVML_FI_DEV_REMAPPED_UNC,
            NVML_FI_DEV_REMAPPED_PENDING,
            NVML_FI_DEV_REMAPPED_FAILURE,
        ],
    );
    // Memory without a sensor reads 0.
    reading.memory_temperature_celsius = memory_temperature.filter(|celsius| *celsius > 0.0);
    reading.remapped_rows = known([("corrected", corrected), ("uncorrected", uncorrected)]);
    (reading.row_remap_pending, reading.row_remap_failed) = (pending, failed);
}

fn known<const N: usize>(figures: [(&'static str, Option<f64>); N]) -> ByLabel {
    figures.into_iter().filter_map(|(label, figure)| Some((label, figure?))).collect()
}

pub fn values<const N: usize>(device: &Device, ids: [u32; N]) -> [Option<f64>; N] {
    let mut samples = device.field_values_for(&ids.map(FieldId)).unwrap_or_default().into_iter();
    ids.map(|_| number(samples.next()?.ok()?))
}

/// Fields summed over all NVLinks. The wrapper's own call can only ask for link 0.
pub fn values_of_all_links<const N: usize>(device: &Device, ids: [u32; N]) -> [Option<f64>; N] {
    let Ok(get_field_values) = &device.nvml().lib().nvmlDeviceGetFieldValues else { return [None; N] };
    // SAFETY: the struct holds only numbers, so all zeros are a value of it.
    let blank: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    let mut fields = ids.map(|id| nvmlFieldValue_t { fieldId: id, scopeId: u32::MAX, ..blank });
    // SAFETY: the handle lives as long as `device`, and `fields` has the N entries that the driver is told of.
    let status = unsafe { get_field_values(device.handle(), N as i32, fields.as_mut_ptr()) };
    fields.map(|field| if status == 0 { number(field.try_into().ok()?) } else { None })
}

fn number(sample: FieldValueSample) -> Option<f64> {
    Some(match sample.value.ok()? {
        SampleValue::F64(value) => value,
        SampleValue::U32(value) => value.into(),
        SampleValue::U64(value) => value as f64,
        SampleValue::I64(value) => value as f64,
    })
}
