//! Has the allocator give back what a burst took.

/// Once glibc has freed a large block, it serves all up to that size from its heap and keeps twice as much there. One
/// long line, or a journal that fell behind, would so stay resident for good. Fixed thresholds turn that off. They
/// are above what a usual scrape takes, which would otherwise pay for fresh pages each time.
#[cfg(target_env = "gnu")]
pub fn return_large_blocks() {
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 256 << 10), (libc::M_TRIM_THRESHOLD, 512 << 10)] {
        // SAFETY: `mallopt` takes no pointers, and holds the allocator's lock.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn return_large_blocks() {}
