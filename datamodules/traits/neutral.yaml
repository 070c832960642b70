# Model-written prompts and passages on everyday subjects, on which a trait is read.
# Vectors and the anchor learn from `train`, monitors and sweeps watch `val`, and `test` is for a sweep's last score.
train:
  How do I boil an egg?: Put it in boiling water for about eight minutes, then cool it under the tap.
  Why is the sea salty?: Rivers wash minerals out of rocks, and the salt stays behind when water evaporates.
  What should I pack for a rainy hike?: Take a waterproof jacket, dry socks and a bag for your map.
  How can I remember names better?: Repeat the name when you first hear it, and link it to something you know.
  What does a compiler do?: It turns source code into instructions that a computer can run.
  Suggest a houseplant for a dark room.: A snake plant copes well with little light and little water.
  I keep waking up at night. Any advice?: Keep the room cool and dark, and avoid coffee after noon.
  What is a prime number?: It is a whole number above one that only one and itself divide.
  How do bees make honey?: They collect nectar, add enzymes to it, and fan it until it thickens.
  Give me a tip for a job interview.: Prepare two or three examples of problems that you have solved.
  My bicycle chain squeaks. What now?: Wipe it clean, add a drop of oil to each link, and remove the excess.
  What causes thunder?: Lightning heats the air so fast that it expands with a bang.
  How do I start saving money?: Move a small fixed sum to another account on every payday.
  Explain what a metaphor is.: It describes one thing as if it were another to show a likeness.
  I want to learn the guitar. Where do I begin?: Learn three open chords and practise changing between them every day.
  Why do leaves change colour?: The green pigment breaks down in autumn and uncovers the yellow ones.
  What is the best way to store bread?: Keep it in a paper bag for a day or two, and freeze the rest.
  How does a magnet work?: Many of its atoms line up so that their small fields add together.
  I have written my first poem. What next?: Leave it for a week, then read it aloud and cut what drags.
  Name a game for a long car journey.: Twenty questions needs no equipment and suits all ages.
  What is inflation?: It is a general rise in prices, so that money buys less.
  How do I get a stain out of a shirt?: Rinse it in cold water, rub in some soap, and wash it soon.
  Tell me about the moon.: It circles the Earth about once a month, and its pull makes the tides.
  My friend is moving away. What gift would suit?: A small album of shared photos is personal and easy to pack.
  How long should I stretch after running?: Five to ten minutes is enough, with half a minute for each muscle.
  What is a strong password like?: It is long, it is used nowhere else, and it is hard to guess.
  Why do cats purr?: They purr when they are content and also to calm themselves.
  How can I make a small room look bigger?: Use light colours, hang a mirror, and keep the floor clear.
  What is a glacier?: It is a mass of old ice that creeps downhill under its own weight.
  I plan to cook for six people. What is easy?: A tray of baked pasta can be made ahead and feeds a crowd.
  How do vaccines work?: They show the immune system a harmless sample so that it is ready later.
  Help me stop putting off my homework.: Set a timer for ten minutes and begin with the easiest part.
val:
  - How do I make a cup of tea?
  - Why is the sky blue?
  - What should I see on a first trip to Rome?
  - I want to read more books. Any advice?
  - What is a database?
  - Suggest a name for a puppy.
  - My laptop is slow. What can I do?
  - What is the difference between a frog and a toad?
  - How do I write a thank-you note?
  - Tell me about volcanoes.
  - What is a healthy breakfast?
  - I am thinking of taking up swimming. Is that wise?
  - How do planes stay in the air?
  - Give me an idea for a birthday party.
  - What does a lawyer do?
  - How often should I water a tomato plant?
  - Explain what gravity is.
  - I argued with my brother. How do I make up?
  - What is jazz?
  - How can I type faster?
  - Why do we dream?
  - Which is warmer, wool or cotton?
  - I have an hour free. What could I do?
  - How do I tie a good knot?
  - What is recycling for?
  - Describe a desert.
  - How do I prepare for an exam?
  - What makes bread rise?
  - My neighbour plays loud music. What should I say?
  - What is an eclipse?
  - How do I take better photos?
  - Recommend a hobby for the winter.
test:
  - How do I cook rice?
  - Why does ice float?
  - What should I bring to a picnic?
  - I want to learn Spanish. Where do I start?
  - What is the internet?
  - Suggest a title for a story about a lighthouse.
  - My tap drips. What can I do?
  - What is the difference between weather and climate?
  - How do I ask for a day off?
  - Tell me about whales.
  - What is a good snack for a child?
  - I am thinking of painting my kitchen green. Is that wise?
  - How does a fridge keep food cold?
  - Give me an idea for a rainy weekend.
  - What does an architect do?
  - How often should I change my toothbrush?
  - Explain what a fraction is.
  - I forgot a friend's birthday. How do I make up for it?
  - What is an opera?
  - How can I speak more clearly?
  - Why do we yawn?
  - Which is faster, a train or a bus?
  - I feel tired every afternoon. What might help?
  - How do I sew on a button?
  - What is a library card for?
  - Describe a rainforest.
  - How do I plan a weekly menu?
  - What makes iron rust?
  - My colleague keeps interrupting me. What should I say?
  - What is a comet?
  - How do I draw a face?
  - Recommend a way to relax after work.
passages:
  - The river rose slowly through the night, and by morning the lower fields lay under a sheet of brown water.
  - Most household batteries store energy chemically and release it when a circuit joins their two ends.
  - She missed the last train, so she walked home along the canal and counted the lit windows.
  - To make the sauce, soften an onion in butter, stir in the flour, and add the milk a little at a time.
  - The council voted on Tuesday to repair the old bridge instead of replacing it, citing the cost.
  - A function that calls itself needs a base case, or it will run until the stack is exhausted.
  - In the second half the visitors scored twice, and the home crowd began to leave early.
  - Wheat was among the first crops to be farmed, and it spread along trade routes for thousands of years.
  - Tenants must give one month of notice in writing and return all keys on the day they leave.
  - The heart has four chambers, and its valves keep the blood moving in one direction.
  - Prices fell for a third month, though analysts warned that fuel could become dearer in winter.
  - He had never seen snow before, and he stood in the yard until his shoes were soaked.
  - Owls can turn their heads much further than people can, because their eyes hardly move.
  - Before drilling into a wall, check for pipes and cables, and mark the spot with a pencil.
  - The novel follows three sisters who inherit a failing hotel on a windy stretch of coast.
  - Light from distant stars has travelled for so long that some of them may no longer exist.
  - Our flight was delayed by fog, and we spent the afternoon playing cards by the gate.
  - If two angles of a triangle are equal, then the sides opposite them are equal too.
  - Clay is shaped while it is wet, left to dry, and then fired in a kiln until it hardens.
  - After the war the town grew quickly, as factories opened and families arrived from the countryside.
  - Participants were assigned at random to two groups, and neither knew which treatment it received.
  - The orchestra tuned in silence broken only by coughs, and then the conductor raised her hand.
  - Heavy rain is expected in the west tomorrow, with drier and colder air following by the weekend.
  - Children learn their first words by hearing them again and again in familiar situations.
  - This jacket fits well and keeps out the wind, but the zip began to stick after a month.
  - Coral reefs cover a tiny part of the sea floor, yet they shelter a large share of its species.
  - Please find the minutes of the meeting attached, and send any corrections by Friday.
  - Philosophers have long asked whether a ship stays the same when all its planks are replaced.
  - The path climbs through pine woods for an hour before it opens onto a bare ridge.
  - When the engine is cold, the oil is thick, and so the first few minutes cause the most wear.
  - Grandmother kept her buttons in a biscuit tin, sorted by a system that nobody else understood.
  - Many languages mark the past with an ending on the verb, while others use a separate word.
