//! Compiled programs on disk, one file each, shared by any number of processes.
//!
//! A file appears whole, by a rename. It holds its entire key and a checksum, so one that is damaged or was made for
//! something else counts as missing, and is replaced. No failure here fails a call.

use opdock_sdk::abi::OPDOCK_LOG_WARNING;
use opdock_sdk::log;
use std::fs::{DirBuilder, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Once;
use std::time::SystemTime;

const MAGIC: &[u8] = b"opdock OpenCL program 1\n";
/// Of every file of ours, finished or not. Others in the folder are left alone.
const SUFFIX: &str = ".opdock-program";

pub struct Cache {
    folder: PathBuf,
    most_bytes: u64,
    warning: Once,
}

/// What comes before the binary's checksum and the binary.
fn header(key: &str) -> Vec<u8> {
    [MAGIC, &(key.len() as u64).to_le_bytes(), key.as_bytes()].concat()
}

impl Cache {
    pub fn new(folder: PathBuf, most_bytes: u64) -> Self {
        Self { folder, most_bytes, warning: Once::new() }
    }

    fn path(&self, key: &str) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        hasher.write(key.as_bytes());
        self.folder.join(format!("{:016x}{SUFFIX}", hasher.finish()))
    }

    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        // Opening a pipe of that name would otherwise wait for ever.
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.path(key)).ok()?;
        let facts = file.metadata().ok()?;
        // The file is code that will run, so nobody else may have written it.
        let is_private = facts.uid() == rustix::process::geteuid().as_raw() && facts.mode() & 0o022 == 0;
        if !facts.is_file() || !is_private || facts.len() > self.most_bytes {
            return None;
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (checksum, binary) = bytes.strip_prefix(header(key).as_slice())?.split_first_chunk()?;
        if binary.is_empty() || u32::from_le_bytes(*checksum) != crc32fast::hash(binary) {
            return None;
        }
        _ = file.set_modified(SystemTime::now());
        Some(binary.to_vec())
    }

    pub fn write(&self, key: &str, binary: &[u8]) {
        if let Err(cause) = self.try_write(key, binary).and_then(|()| self.trim()) {
            let message = format!("opencl: compiled programs are not kept in {}: {cause}", self.folder.display());
            self.warning.call_once(|| log(OPDOCK_LOG_WARNING, &message));
        }
    }

    fn try_write(&self, key: &str, binary: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.folder)?;
        file.write_all(&[&header(key), &crc32fast::hash(binary).to_le_bytes()[..], binary].concat())?;
        file.persist(self.path(key))?;
        Ok(())
    }

    /// Removes the files that were used longest ago, until the rest fit.
    fn trim(&self) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in self.folder.read_dir()?.flatten() {
            // Another process may be removing it.
            if let Ok(facts) = entry.metadata()
                && entry.file_name().to_string_lossy().ends_with(SUFFIX)
            {
                files.push((facts.modified()?, facts.len(), entry.path()));
            }
        }
        files.sort();
        let mut bytes = 0;
        for (_, length, path) in files.iter().rev() {
            bytes += length;
            if bytes > self.most_bytes {
                _ = std::fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    fn cache(most_bytes: u64) -> (Cache, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (Cache::new(folder.path().join("new/folder"), most_bytes), folder)
    }

    #[test]
    fn any_damage_is_a_miss() {
        let (cache, _folder) = cache(1 << 20);
        cache.write("key", b"binary");
        assert_eq!(cache.read("key").unwrap(), b"binary");
        let whole = fs::read(cache.path("key")).unwrap();
        for position in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped, &whole[..position]] {
                fs::write(cache.path("key"), damaged).unwrap();
                assert_eq!(cache.read("key"), None, "at {position}");
            }
        }
    }

    #[test]
    fn a_file_of_another_key_or_that_others_may_write_is_a_miss() {
        let (cache, _folder) = cache(1 << 20);
        cache.write("key", b"binary");
        fs::copy(cache.path("key"), cache.path("other")).unwrap();
        assert_eq!(cache.read("other"), None);
        fs::set_permissions(cache.path("key"), fs::Permissions::from_mode(0o666)).unwrap();
        assert_eq!(cache.read("key"), None);
        rustix::fs::mkfifoat(rustix::fs::CWD, cache.path("pipe"), rustix::fs::Mode::RUSR).unwrap();
        assert_eq!(cache.read("pipe"), None);
    }

    #[test]
    fn the_least_recently_used_go_first_and_foreign_files_stay() {
        let (cache, _folder) = cache(2500);
        for (key, age) in [("a", 20), ("b", 10)] {
            cache.write(key, &[1; 1000]);
            File::open(cache.path(key)).unwrap().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        }
        fs::write(cache.folder.join("notes.txt"), [0; 9000]).unwrap();
        cache.read("a").unwrap();
        cache.write("c", &[1; 1000]);
        assert_eq!(["a", "b", "c"].map(|key| cache.read(key).is_some()), [true, false, true]);
        assert!(cache.folder.join("notes.txt").exists());
    }

    #[test]
    fn removing_the_folder_at_any_moment_gives_only_misses() {
        let (cache, _folder) = cache(1 << 24);
        std::thread::scope(|scope| {
            let users = [1, 2].map(|byte| {
                let cache = &cache;
                scope.spawn(move || {
                    let (key, binary) = (byte.to_string(), vec![byte; 50_000]);
                    for _ in 0..100 {
                        cache.write(&key, &binary);
                        assert!(cache.read(&key).is_none_or(|found| found == binary));
                    }
                })
            });
            while !users.iter().all(|user| user.is_finished()) {
                _ = fs::remove_dir_all(&cache.folder);
            }
        });
        cache.write("key", b"binary");
        assert_eq!(cache.read("key").unwrap(), b"binary");
    }

    #[test]
    fn a_reader_never_misses_while_writers_race() {
        let (cache, _folder) = cache(1 << 24);
        cache.write("key", &[0; 50_000]);
        std::thread::scope(|scope| {
            for byte in 1..4 {
                let cache = &cache;
                scope.spawn(move || {
                    for _ in 0..20 {
                        cache.write("key", &[byte; 50_000]);
                        assert_eq!(cache.read("key").unwrap().len(), 50_000);
                    }
                });
            }
        });
    }
}
