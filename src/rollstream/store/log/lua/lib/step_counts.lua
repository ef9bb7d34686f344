-- Counts what became of the training tasks on the way to each step, for `Sealed.counts`.
-- Outcomes go to the same steps as in `log/lineage.py`. Both functions take journal records and read nothing but
-- `batch_order`, so a restore that calls them in the journal's order comes to the same counts.
local dropped_outcomes = {'filtered', 'stale', 'cancelled', 'dead'}

local function mean_reward(outcome)
  local rewards, sum = (outcome.summary or {}).rewards or {}, 0
  for _, reward in ipairs(rewards) do sum = sum + reward end
  return #rewards > 0 and sum / #rewards or nil
end

-- Keeps what a step will need to know of an `Outcome`.
local function count_for_step(outcome)
  if outcome.kind ~= 'train' then return end
  local reward = mean_reward(outcome)
  if outcome.offset then
    call('HSET', K.step_counts, text(outcome.offset), encode({reward_sum = reward or 0, scored = reward and 1 or 0}))
    return
  end
  local field = call('LPOS', K.batch_order, outcome.batch) and 'batch:' .. outcome.batch or 'next'
  local counts = load(K.step_counts, field) or {reward_sum = 0, scored = 0}
  counts[outcome.outcome] = (counts[outcome.outcome] or 0) + 1
  if reward then counts.reward_sum, counts.scored = counts.reward_sum + reward, counts.scored + 1 end
  call('HSET', K.step_counts, field, encode(counts))
end

-- Removes and returns the `StepCounts` of a `Sealed` record. It is nil if a release that kept no counts delivered one
-- of the step's groups.
local function take_step_counts(sealed)
  local total, complete = {reward_sum = 0, scored = 0}, true
  for _, outcome in ipairs(dropped_outcomes) do total[outcome] = 0 end
  local function take(field)
    local counts = load(K.step_counts, field)
    for name, value in pairs(counts or {}) do total[name] = total[name] + value end
    return counts and call('HDEL', K.step_counts, field)
  end
  for _, offset in ipairs(sealed.offsets or {}) do complete = take(text(offset)) and complete end
  take('next')
  local batches = sealed.batch and {sealed.batch} or call('LRANGE', K.batch_order, 0, -1)
  for _, id in ipairs(batches) do take('batch:' .. id) end
  total.reward = total.scored > 0 and total.reward_sum / total.scored or nil
  total.reward_sum, total.scored = nil, nil
  return complete and total or nil
end
