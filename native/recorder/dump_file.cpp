#include "recorder/dump_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "recorder/clock.h"

namespace rankscope {

DumpFile::DumpFile(const std::string& path, size_t bytes) : bytes_(bytes) {
  descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  if (descriptor_ <= STDERR_FILENO) {  // the job has closed that stream, and may still write to it
    close(std::exchange(descriptor_, fcntl(descriptor_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)));
  }
  // Readers tell a live writer by this lock, which the kernel drops however the process ends.
  while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
  }
  // With the blocks reserved now, a full disk is an error here and not a SIGBUS later.
  int error;
  while ((error = posix_fallocate(descriptor_, 0, bytes)) == EINTR) {
  }
  void* mapping = MAP_FAILED;
  if (!error) {
    mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    error = errno;
  }
  if (mapping == MAP_FAILED) {
    close(descriptor_);
    unlink(path.c_str());
    throw std::system_error(error, std::generic_category());
  }
  // Read-ahead would bring in, and later write out, pages that no record has reached.
  madvise(mapping, bytes, MADV_RANDOM);
  header_ = static_cast<Header*>(mapping);
  header_->version = kFormatVersion;
  header_->file_bytes = bytes;
  header_->first_anchor = take_anchor();
  header_->heartbeat = now();
  header_->exit_code = -1;
}

void DumpFile::publish() {
  __atomic_thread_fence(__ATOMIC_RELEASE);
  std::memcpy(header_->magic, kMagic, sizeof kMagic);
}

Ring& DumpFile::ring(const RingSpec& spec) {
  std::lock_guard lock(mutex_);
  auto& ring = rings_[spec.name];
  if (!ring) {
    if (!spec.capacity || spec.capacity & (spec.capacity - 1) || spec.record_bytes % 8) {
      throw std::invalid_argument("a ring holds 2^n records of whole words: " + spec.name);
    }
    const size_t slot_bytes = spec.record_bytes + 8;
    Section& section = add_section(spec, slot_bytes, slot_bytes * scaled(spec.capacity));
    ring = std::make_unique<Ring>(&section, data_of(section));
  }
  return *ring;
}

Section& DumpFile::add_bytes(const std::string& name, size_t bytes_at_default_size) {
  std::lock_guard lock(mutex_);
  return add_section({name, 0, 0, "", SectionKind::kBytes}, 8, scaled(bytes_at_default_size));
}

Section& DumpFile::add_section(const RingSpec& spec, size_t slot_bytes, size_t bytes) {
  const uint32_t index = header_->section_count;
  if (index == kMostSections || bytes > bytes_ - used_ ||
      spec.name.size() >= sizeof(Section::name) ||
      spec.columns.size() >= sizeof(Section::columns)) {
    throw std::length_error("the dump has no room for " + spec.name);
  }
  Section& section = header_->sections[index];
  spec.name.copy(section.name, spec.name.size());
  spec.columns.copy(section.columns, spec.columns.size());
  section.kind = spec.kind;
  section.slot_bytes = slot_bytes;
  section.offset = used_;
  section.bytes = bytes;
  used_ += (bytes + 63) & ~size_t{63};
  store_release(header_->section_count, index + 1);
  return section;
}

char* DumpFile::data_of(const Section& section) const {
  return reinterpret_cast<char*>(header_) + section.offset;
}

size_t DumpFile::scaled(size_t at_default_size) const {
  // Bytes beyond a power of two are room for more rings, and make no ring larger.
  const size_t nominal_bytes = size_t{1} << (63 - __builtin_clzll(bytes_));
  return std::max<size_t>(1, at_default_size * nominal_bytes / kDefaultDumpBytes);
}

bool DumpFile::leave_file() {
  return mmap(header_, bytes_, PROT_READ | PROT_WRITE,
              MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

void DumpFile::disown() {
  if (descriptor_ < 0) return;
  leave_file();
  close(std::exchange(descriptor_, -1));
}

bool DumpFile::recover_from_fault(const void* address) {
  struct stat status;
  if (fstat(descriptor_, &status) != 0) return false;
  const auto size = static_cast<size_t>(status.st_size);
  const bool inside =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(header_) < bytes_;
  // A handler in front of ours, such as faulthandler's, raises the signal anew without the address.
  const bool is_ours = inside || (size < bytes_ && !has_failed_);
  if (!is_ours || !leave_file()) return false;
  if (has_failed_.exchange(true)) return true;
  // Without this mark, and the lock that we keep, the rank would seem to be stuck or dead.
  const Tick time = now();
  if (size >= sizeof(Header)) {
    (void)!pwrite(descriptor_, &time, sizeof time, offsetof(Header, detached_at));
  }
  constexpr char kWarning[] =
      "rankscope: the dump was cut short or its disk has failed. Training goes on without it.\n";
  (void)!write(STDERR_FILENO, kWarning, sizeof kWarning - 1);
  return true;
}

}  // namespace rankscope
