#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    mfud::fuzzing::kernels(input);
});
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max: usize, seed: u32| {
    mfud_fuzz::mutate(data, size, max, seed)
});
