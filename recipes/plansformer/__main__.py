from recipes.plansformer import PlansformerRecipe

if __name__ == "__main__":
    PlansformerRecipe.main()
