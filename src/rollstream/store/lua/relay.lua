--runs without the run
-- Runs commands that a full Redis has refused, and returns their replies. The payloads are their words, and
-- `args.lengths` says how many each command has.
local replies, first = {}, 2
for i, length in ipairs(args.lengths) do
  replies[i], first = call(unpack(ARGV, first, first + length - 1)), first + length
end
return replies
