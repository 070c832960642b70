; A robot with two hands carries balls between rooms, as in the first planning competition.
(define (domain gripper)
  (:predicates (room ?room) (ball ?ball) (gripper ?hand)
               (at-robby ?room) (at ?ball ?room) (free ?hand) (carry ?ball ?hand))
  (:action move
    :parameters (?from ?to)
    :precondition (and (room ?from) (room ?to) (at-robby ?from))
    :effect (and (not (at-robby ?from)) (at-robby ?to)))
  (:action pick
    :parameters (?ball ?room ?hand)
    :precondition (and (ball ?ball) (room ?room) (gripper ?hand) (at ?ball ?room) (at-robby ?room) (free ?hand))
    :effect (and (not (at ?ball ?room)) (not (free ?hand)) (carry ?ball ?hand)))
  (:action drop
    :parameters (?ball ?room ?hand)
    :precondition (and (ball ?ball) (room ?room) (gripper ?hand) (carry ?ball ?hand) (at-robby ?room))
    :effect (and (not (carry ?ball ?hand)) (at ?ball ?room) (free ?hand))))
