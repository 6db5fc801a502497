#include "device/stream_time.h"

#include "device/runtime.h"

#include <c10/util/ApproximateClock.h>

#include <cmath>

namespace opdock_torch {
namespace {

// The library has no flag for it, so the first event is asked. Devices of one kind are taken to agree.
bool can_time_events(c10::Stream stream) {
    static const bool answer = [&] {
        const opdock::Event event = record_event(stream);
        double seconds = 0;
        const opdock_status status = api().opdock_event_elapsed(event.get(), event.get(), &seconds);
        if (status != OPDOCK_UNSUPPORTED) {
            check(status);
        }
        return status == OPDOCK_OK;
    }();
    return answer;
}

} // namespace

StreamTime::StreamTime(c10::Stream stream) : stream_(stream) {
    if (can_time_events(stream)) {
        event_ = record_event(stream);
    } else {
        synchronize(stream);
    }
    queued_at_ = c10::getTime();
}

int64_t StreamTime::nanoseconds_until(const StreamTime &end) const {
    if (!event_) {
        return end.queued_at_ - queued_at_;
    }
    double seconds = 0;
    check(api().opdock_event_elapsed(event_->get(), end.event_->get(), &seconds));
    return std::llround(seconds * 1e9);
}

int64_t StreamTime::wait() const {
    if (!event_) {
        return queued_at_;
    }
    check(api().opdock_event_synchronize(event_->get()));
    return c10::getTime();
}

} // namespace opdock_torch
