import shutil

from pytest import approx

from support.process import mfud


def test_chosen_folders_show_their_file_systems_space(serve, tmp_path):
    daemon = serve("--watch-disk", tmp_path, "--watch-disk", "/dev/shm", "--watch-disk", tmp_path)
    scrape = daemon.until("mfud_source_up", 1, source="disk")
    for folder in (tmp_path, "/dev/shm"):
        usage = shutil.disk_usage(folder)
        assert scrape.get("mfud_disk_size_bytes", folder=folder) == usage.total
        assert scrape.get("mfud_disk_free_bytes", folder=folder) == approx(usage.free, abs=usage.total / 50)


def test_a_missing_folder_is_reported_and_found_later(serve, tmp_path):
    later = tmp_path / "checkpoints"
    daemon = serve("--watch-disk", later, "--watch-disk", tmp_path, "--sample-every", "100ms")
    daemon.until_logged(f"cannot read the free space of {later}")
    scrape = daemon.until("mfud_disk_free_bytes", folder=tmp_path)
    assert scrape.get("mfud_source_up", source="disk") == 0
    later.mkdir()
    daemon.until("mfud_disk_free_bytes", folder=later)


def test_the_neuron_compile_cache_is_watched_once_it_exists(serve, tmp_path):
    cache = tmp_path / "cache"
    daemon = serve("--sample-every", "100ms", env={"NEURON_COMPILE_CACHE_URL": cache})
    assert not daemon.scrape().all("mfud_disk_free_bytes")
    cache.mkdir()
    daemon.until("mfud_disk_free_bytes", folder=cache)


def test_a_period_that_would_spin_is_refused():
    done = mfud("serve", "--sample-every", "0s", check=False, timeout=30)
    assert done.returncode == 2
    assert "from 10ms to 1h" in done.stderr
