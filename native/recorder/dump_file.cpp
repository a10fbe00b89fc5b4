#include "recorder/dump_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "recorder/clock.h"

namespace rankscope {

DumpFile::DumpFile(const std::string& path, size_t bytes) : bytes_(bytes) {
  descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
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
  return std::max<size_t>(1, at_default_size * bytes_ / kDefaultDumpBytes);
}

void DumpFile::disown() {
  if (descriptor_ < 0) return;
  mmap(header_, bytes_, PROT_READ | PROT_WRITE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  close(descriptor_);
  descriptor_ = -1;
}

}  // namespace rankscope
