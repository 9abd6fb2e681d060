#include "cluster/planner/hardware.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/settings.h"

namespace cleave::planner {
namespace {

constexpr int kVersion = 1;
constexpr LinkSpeed kSharedMemory{5e-6, 1e12};  // the workers' own copying is counted apart
constexpr LinkSpeed kEthernet{50e-6, 1.25e9};

// A layer's small operations pass over each hidden value about this many bytes' worth.
constexpr double kBytesPerValue = 64;

struct RateField {
  const char* key;
  double Rates::*member;
  double unit;
};

constexpr std::array<RateField, 6> kRateFields{{
    {"bandwidth_gb_s", &Rates::bandwidth, 1e9},
    {"cache_bandwidth_gb_s", &Rates::cache_bandwidth, 1e9},
    {"tflops", &Rates::flops, 1e12},
    {"expert_tflops", &Rates::expert_flops, 1e12},
    {"attention_tflops", &Rates::attention_flops, 1e12},
    {"values_per_us", &Rates::values, 1e6},
}};

constexpr double kLeast = 1e-9;
constexpr double kMost = 1e9;

void reject_unread(const Settings& settings) {
  for (const std::string& key : settings.unread()) settings.reject(key, "there is no such setting");
}

Rates read_rates(const Settings& settings) {
  Rates rates = Rates::typical(settings.real("bandwidth_gb_s", kLeast, kMost) * 1e9,
                               settings.real("tflops", kLeast, kMost) * 1e12);
  for (const auto& [key, member, unit] : kRateFields) {
    rates.*member = settings.real(key, kLeast, kMost, rates.*member / unit) * unit;
  }
  rates.layer_seconds = settings.real("layer_overhead_us", 0, kMost, 0) * 1e-6;
  rates.overlap = settings.real("overlap", 1, 16, rates.overlap);
  return rates;
}

Machines read_machines(const Settings& settings) {
  Machines machines{.count = settings.integer("count", 1, kMaxMachines, 1),
                    .accelerators = settings.integer("accelerators", 0, kMaxAccelerators, 0),
                    .cores = settings.integer("cores", 1, kMaxCores, 1),
                    .memory_bytes = settings.real("memory_gb", kLeast, kMost) * 1e9,
                    .rates = read_rates(settings)};
  if (machines.accelerators > 0 && machines.cores > 1)
    settings.reject("cores", "the accelerators do the work");
  if (settings.has("one_core")) {
    const Settings core = settings.child("one_core");
    machines.one_core = read_rates(core);
    reject_unread(core);
  }
  reject_unread(settings);
  return machines;
}

void write_rates(const Rates& rates, Json& json) {
  for (const auto& [key, member, unit] : kRateFields) json[key] = rates.*member / unit;
  json["layer_overhead_us"] = rates.layer_seconds * 1e6;
  json["overlap"] = rates.overlap;
}

Json write_machines(const Machines& machines) {
  Json json;
  json["count"] = machines.count;
  json[machines.accelerators > 0 ? "accelerators" : "cores"] =
      machines.accelerators > 0 ? machines.accelerators : machines.cores;
  json["memory_gb"] = machines.memory_bytes / 1e9;
  write_rates(machines.rates, json);
  if (machines.one_core) write_rates(*machines.one_core, json["one_core"]);
  return json;
}

}  // namespace

Rates Rates::typical(double bandwidth, double flops) {
  return {bandwidth, bandwidth, flops, flops, flops / 2, bandwidth / kBytesPerValue};
}

double Rates::seconds(double reading, double computing) const {
  const auto [shorter, longer] = std::minmax(reading, computing);
  return longer > 0 ? longer * std::pow(1 + std::pow(shorter / longer, overlap), 1 / overlap) : 0;
}

Rates Machines::rates_of(double threads) const {
  if (threads >= cores) return rates;
  Rates part = one_core && threads < 2 ? *one_core : rates;
  for (const RateField& field : kRateFields) {
    const double whole = rates.*field.member;
    part.*field.member = std::min(whole, threads * (one_core ? (*one_core).*field.member : whole / cores));
  }
  return part;
}

LinkSpeed Hardware::link() const {
  const LinkSpeed usual = is_local() ? kSharedMemory : kEthernet;
  return {link_latency.value_or(usual.latency), link_bandwidth.value_or(usual.bandwidth)};
}

Hardware hardware_from_json(const Json& json, const std::string& file) {
  const Settings settings(file, json);
  if (!json.contains("version") || json["version"] != kVersion) {
    settings.reject("version", "this Cleave reads hardware files of version 1");
  }
  settings.integer("version", kVersion, kVersion);
  Hardware hardware{read_machines(settings.child("machines"))};
  if (settings.has("expert_machines"))
    hardware.expert_machines = read_machines(settings.child("expert_machines"));
  const Settings link = settings.child("link");
  if (link.has("latency_us")) hardware.link_latency = link.real("latency_us", 0, kMost) * 1e-6;
  if (link.has("bandwidth_gb_s")) hardware.link_bandwidth = link.real("bandwidth_gb_s", kLeast, kMost) * 1e9;
  reject_unread(link);
  reject_unread(settings);
  return hardware;
}

Json hardware_to_json(const Hardware& hardware) {
  Json json;
  json["version"] = kVersion;
  json["machines"] = write_machines(hardware.machines);
  if (hardware.expert_machines) json["expert_machines"] = write_machines(*hardware.expert_machines);
  if (hardware.link_latency) json["link"]["latency_us"] = *hardware.link_latency * 1e6;
  if (hardware.link_bandwidth) json["link"]["bandwidth_gb_s"] = *hardware.link_bandwidth / 1e9;
  return json;
}

}  // namespace cleave::planner
