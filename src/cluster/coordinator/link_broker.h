#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/coordinator/send.h"

namespace cleave {

// Keeps a link between each attention worker and each expert worker, and decides who is to blame for one that
// cannot be made. It reads no clock.
class LinkBroker {
 public:
  struct Verdict {
    WorkerId worker;
    std::string reason;
  };

  LinkBroker(Send send, Seconds timeout) : send_(std::move(send)), timeout_(timeout) {}

  void add(WorkerId worker, Role role, const std::string& host, Seconds now);
  void remove(WorkerId worker);

  // News of a link that has been replaced, or that is not the sender's, is ignored.
  void opened(WorkerId from, const LinkOpened& news);
  void up(WorkerId from, const LinkUp& news);
  void lost(WorkerId from, const LinkLost& news, Seconds now);

  // Whether it has reached every proven worker of the other side. Until then it gets no work, so a newcomer
  // that cannot be reached disturbs nobody.
  bool is_proven(WorkerId worker) const { return ends_.contains(worker) && ends_.at(worker).proven; }

  // Tries broken links again. The worker that it returns must be removed.
  std::optional<Verdict> review(Seconds now);

  std::vector<LinkView> links_of(WorkerId worker) const;

 private:
  struct End {
    Role role;
    std::string host;
    bool proven = false;
  };

  struct Pair {
    WorkerId older = 0, newer = 0;
    LinkId link = 0;  // 0 between attempts
    std::map<WorkerId, std::string> addresses, transports;
    Seconds deadline = 0;  // for being up
    Seconds last_loss = 0;
    int losses = 0;  // of a link that was up, in close succession
    std::string failure = "it did not come up in time";

    bool is_up() const { return transports.size() == 2; }
    bool has(WorkerId worker) const { return worker == older || worker == newer; }
    WorkerId other(WorkerId worker) const { return worker == older ? newer : older; }
  };

  void open(Pair& pair);
  Pair* find(WorkerId from, LinkId link);
  void prove();
  WorkerId blame(const Pair& pair) const;

  Send send_;
  Seconds timeout_;
  std::map<WorkerId, End> ends_;
  std::vector<Pair> pairs_;
  LinkId last_link_ = 0;
};

}  // namespace cleave
